//! What a backend is given in order to start a run.

use std::path::Path;

use runyard_core::Plan;
use runyard_core::terminal::Terminals;
use runyard_host::Environment;
use runyard_record::{Launch, Record};

use crate::Reporter;
use crate::options::RemoteOptions;
use crate::staging::{Binary, Snapshot};
pub use crate::words::{shell_line, text};

/// The filter of the diagnostic log, which a launch passes on to its agents.
pub const LOG_VARIABLE: &str = "RUNYARD_LOG";
/// Starts the argument that gives it to an agent.
pub const LOG_FLAG: &str = "--log=";

#[non_exhaustive]
pub struct Request<'a> {
    pub plan: &'a Plan,
    /// In a dry run it does not exist.
    pub record: &'a Record,
    pub launch: &'a Launch,
    /// What nodes run as their agent. For a remote backend with a shared folder it is in the record, at [`Record::bin_dir`].
    pub binary: &'a Binary,
    /// In a dry run, the code that would be copied. Otherwise it is in the record, if the run has a snapshot.
    pub snapshot: Option<&'a Snapshot>,
    /// The client stays to show the output.
    pub foreground: bool,
    /// The run's one worker is to get the client's stdin.
    pub stdin: bool,
    /// The client has input that no worker can get, so reading stdin is to fail.
    pub withholds_stdin: bool,
    /// What workers' stdout and stderr are to be, in place of pipes.
    pub terminals: Terminals,
    /// The submitter's. Read variables from it, and start programs through it.
    pub environment: &'a Environment,
    pub reporter: &'a dyn Reporter,
}

impl<'a> Request<'a> {
    pub fn new(
        plan: &'a Plan,
        record: &'a Record,
        launch: &'a Launch,
        binary: &'a Binary,
        environment: &'a Environment,
        reporter: &'a dyn Reporter,
    ) -> Self {
        Self {
            plan,
            record,
            launch,
            binary,
            snapshot: None,
            foreground: false,
            stdin: false,
            terminals: [None; 2],
            withholds_stdin: launch.withholds_stdin && plan.tasks.is_none(),
            environment,
            reporter,
        }
    }

    /// The command that starts an agent on a node that shares the record's folder.
    ///
    /// Add `--node NUMBER`, or `--node-variable NAME` where a variable holds the number; with both, they are added up.
    pub fn agent_command(&self) -> Vec<String> {
        let mut command = self.binary.command_for(self.record);
        command.extend(self.agent_arguments());
        if let Some(interface) = RemoteOptions::of(&self.plan.options).interface {
            command.push(format!("--listen={interface}"));
        }
        if self.stdin {
            command.push("--stdin=record".to_owned());
        }
        command
    }

    /// `#` lines that say what the agents will run, which they read from the record and not from their request.
    pub fn workers_comment(&self) -> String {
        let mut lines = vec![format!("In {}, the agents run:", self.plan.placement.work_dir)];
        let mut last_setup = Vec::new();
        for role in &self.plan.roles {
            let setup = self.plan.setup_of(role);
            if setup != last_setup {
                lines.extend(setup.iter().map(|line| format!("  setup: {line}")));
                last_setup = setup;
            }
            if let Some(tasks) = &self.plan.tasks {
                lines.extend(
                    tasks
                        .stages
                        .iter()
                        .map(|stage| format!("  {}: {}{}", stage.name, stage.command, stage.items)),
                );
                continue;
            }
            let variables: String =
                role.env.iter().map(|(name, value)| format!("{name}={} ", shell_line([value]))).collect();
            let fewest = role.min_nodes.map(|fewest| format!("{fewest}:")).unwrap_or_default();
            let spares =
                if role.spares > 0 { format!(" and {} spare(s)", role.spares) } else { String::new() };
            let shape = format!("{fewest}{}x{}{spares}", role.working_nodes(), role.procs);
            lines.push(format!("  {}: {shape} of {variables}{}", role.name, role.command));
        }
        let escaped = |c: char| if c.is_control() { c.escape_debug().to_string() } else { c.to_string() };
        lines.iter().map(|line| format!("# {}\n", line.chars().map(escaped).collect::<String>())).collect()
    }

    pub fn agent_arguments(&self) -> Vec<String> {
        let launch = self.launch.number.to_string();
        let own =
            ["agent", "--record", &text(self.record.dir()), "--launch", &launch, "--tag", &self.launch.tag];
        // Where others can take over, a node whose agent has just been killed is the worse choice.
        let pause = if self.plan.can_spare_a_node() && self.plan.nodes() > 1 { "5s" } else { "0s" };
        // Other hosts' commands would not find a new agent.
        let is_replaced = self.plan.may_lose_a_node() && self.plan.placement.own_node.is_none();
        let replace = is_replaced.then(|| format!("--replace-after={pause}"));
        own.map(String::from).into_iter().chain(replace).chain(self.common_flags()).collect()
    }

    /// The folders that a container must see at the paths that the client does.
    pub fn shared_folders(&self) -> Vec<String> {
        let (record, placement) = (self.record.dir(), &self.plan.placement);
        let work_dir =
            (!Path::new(&placement.work_dir).starts_with(record)).then(|| placement.work_dir.clone());
        [text(record), placement.output_dir.clone()].into_iter().chain(work_dir).collect()
    }

    /// What an agent takes wherever it finds its plan.
    pub fn common_flags(&self) -> impl Iterator<Item = String> + use<> {
        let filter = self.environment.non_empty(LOG_VARIABLE).map(|filter| format!("{LOG_FLAG}{filter}"));
        let withheld = self.withholds_stdin.then(|| "--stdin=withheld".to_owned());
        let terminals = ["stdout", "stderr"].into_iter().zip(self.terminals);
        let terminals = terminals.filter_map(|(name, size)| Some(format!("--{name}-terminal={}", size?)));
        withheld.into_iter().chain(terminals).chain(filter)
    }
}
