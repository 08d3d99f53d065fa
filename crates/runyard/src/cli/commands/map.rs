use std::io::IsTerminal;

use runyard_core::job::{Batch, Boost, ItemRange, Retries, Stage};
use runyard_core::plan::MAP_STAGE;
use runyard_core::units::{Amount, Memory, Span};
use runyard_core::{Invalid, Job};

use super::run;
use crate::Result;
use crate::cli::Context;

/// The options of `run` that a job of tasks has no use for.
const NOT_FOR_TASKS: [&str; 15] = [
    "keep_state",
    "keep_every",
    "write_every",
    "file",
    "no_stdin",
    "spares",
    "hang_timeout",
    "startup_timeout",
    "no_probe",
    "metrics",
    "preload",
    "final_statuses",
    "health",
    "numa_binding",
    "restarts",
];

/// Run a program once for each item, on nodes that are taken once
#[derive(clap::Args)]
#[command(
    override_usage = "runyard map [OPTIONS] (--range FIRST-LAST | --lines FILE | --glob PATTERN) PROGRAM [ARGS]...",
    after_help = "Each item takes the place of {}, and is in RUNYARD_ITEM.\n\nExamples:\n  runyard map --glob 'audio/*.wav' encode.py {} --out {output_dir}\n  runyard map -b slurm -j 2x16 --range 0-99 --retries 2 score.py --shard {}",
    mut_args = |arg| if NOT_FOR_TASKS.contains(&arg.get_id().as_str()) { arg.hide(true) } else { arg },
    mut_arg("shape", |arg| arg.help("Nodes, and the most tasks that each runs at once [default: one node, and what fits it]"))
)]
#[group(skip)]
pub struct Args {
    /// The items are these numbers, with both ends
    #[arg(
        long,
        value_name = "FIRST-LAST",
        group = "items",
        required_unless_present = "items",
        help_heading = "Tasks"
    )]
    range: Option<ItemRange>,

    /// The items are the lines of this file, or of stdin for -
    #[arg(long, value_name = "FILE", group = "items", help_heading = "Tasks")]
    lines: Option<String>,

    /// The items are the paths that match. Quote the pattern
    #[arg(long, value_name = "PATTERN", group = "items", help_heading = "Tasks")]
    glob: Option<String>,

    /// Items for each process [default: 1]
    #[arg(long, value_name = "N", help_heading = "Tasks")]
    batch: Option<Batch>,

    /// How often a task that fails is tried again [default: 0]
    #[arg(long, value_name = "N", help_heading = "Tasks")]
    retries: Option<Retries>,

    /// CPUs for each task [default: 1]
    #[arg(long, value_name = "N", help_heading = "Tasks")]
    task_cpus: Option<Amount>,

    /// GPUs for each task: a part of one, or whole ones [default: 0]
    #[arg(long, value_name = "N", help_heading = "Tasks")]
    task_gpus: Option<Amount>,

    /// Memory for each task [default: the node's, in proportion to the task's CPUs]
    #[arg(long, value_name = "SIZE", help_heading = "Tasks")]
    task_memory: Option<Memory>,

    /// How long one attempt of a task may run
    #[arg(long, value_name = "DURATION", help_heading = "Tasks")]
    task_timeout: Option<Span>,

    /// Give the last tasks idle CPUs and memory, up to this many times their own
    #[arg(long, value_name = "FACTOR", help_heading = "Tasks")]
    boost: Option<Boost>,

    /// Give the last tasks a second copy on another node if they straggle
    #[arg(long, help_heading = "Tasks")]
    speculate: bool,

    #[command(flatten)]
    run: run::Args,
}

pub fn run(args: &Args, context: &Context) -> Result<u8> {
    args.run.with_job(context, |mut job| {
        let stage = args.stage(&mut job)?;
        job.tasks.insert(MAP_STAGE.to_owned(), stage);
        run::start(&args.run, &job, context)
    })
}

impl Args {
    /// It takes the job's command.
    fn stage(&self, job: &mut Job) -> Result<Stage> {
        if !job.tasks.is_empty() {
            return Err(Invalid::new("the job has tasks of its own")
                .help("start it with `runyard run -f`")
                .into());
        }
        let program = job.command.iter().flat_map(|command| command.words()).next().unwrap_or_default();
        if let Some(first) = self.glob.as_ref().filter(|pattern| is_expanded(pattern, &program)) {
            return Err(Invalid::new(format!(
                "the shell seems to have expanded the pattern, into {first} {program} ..."
            ))
            .help("put it in quotes, like --glob '*.wav'")
            .into());
        }
        let mut stage = Stage::default();
        stage.lines = match self.lines.as_deref() {
            Some("-") if std::io::stdin().is_terminal() => {
                return Err(Invalid::new("--lines - reads stdin, which is a terminal")
                    .help("pipe the items in, or name a file")
                    .into());
            }
            Some("-") => Some("/dev/stdin".to_owned()),
            _ => self.lines.clone(),
        };
        stage.lines.iter_mut().for_each(run::use_attached);
        (stage.command, stage.range, stage.glob) = (job.command.take(), self.range, self.glob.clone());
        (stage.batch, stage.retries, stage.timeout) = (self.batch, self.retries, self.task_timeout);
        (stage.boost, stage.speculate) = (self.boost, self.speculate);
        (stage.resources.cpus, stage.resources.gpus) = (self.task_cpus, self.task_gpus);
        stage.resources.memory = self.task_memory;
        Ok(stage)
    }
}

/// An unquoted pattern leaves its first match as the pattern, and its second as the program, which must not be run.
fn is_expanded(pattern: &str, program: &str) -> bool {
    let [first, second] = [pattern, program].map(std::path::Path::new);
    first.exists() && second.exists() && first.extension() == second.extension() && pattern < program
}
