//! A program with a backend and a runtime of its own. Given RUNYARD_TEST_EMBEDDED it is `runyard`; otherwise it tests itself.

use std::process::{Child, Command, ExitCode, Stdio};
use std::sync::Mutex;

use runyard::backends::{Capabilities, Description, Health, Launched, Nodes, Request, Submitted};
use runyard::core::job::Options;
use runyard::core::record::Home;
use runyard::core::runtime::{self, Runtime};
use runyard::{Backend, Client, Job, Registry, Result, Submission, Urgency};

const AS_RUNYARD: &str = "RUNYARD_TEST_EMBEDDED";

static AGENTS: Mutex<Vec<Child>> = Mutex::new(Vec::new());

/// Its nodes are this process's children.
struct Children;

impl Backend for Children {
    fn describe(&self) -> Result<Description> {
        Ok(Description::new("Child processes", Capabilities::default(), Vec::new()))
    }

    fn probe(&self, _: &Options) -> Health {
        Health::usable("always")
    }

    fn render(&self, request: &Request<'_>) -> Result<String> {
        Ok(request.agent_command().join(" "))
    }

    fn submit(&self, request: &Request<'_>) -> Result<Submitted> {
        let words = request.agent_command();
        for node in 0..request.plan.nodes() {
            let mut command = Command::new(&words[0]);
            command.args(&words[1..]).args([&format!("--node={node}"), "--listen=127.0.0.1:0"]);
            AGENTS.lock().unwrap().push(command.env(AS_RUNYARD, "1").env("VIA", "children").spawn()?);
        }
        Ok(Submitted::new("children", &()))
    }

    fn observe(&self, runs: &[&Launched]) -> Vec<Result<Nodes>> {
        let any_alive = AGENTS.lock().unwrap().iter_mut().any(|agent| agent.try_wait().unwrap().is_none());
        runs.iter().map(|_| Ok(if any_alive { Nodes::Alive } else { Nodes::Gone(None) })).collect()
    }

    /// The leader finds the request in the record.
    fn cancel(&self, _: &Launched, _: Urgency) -> Result<()> {
        Ok(())
    }

    fn release(&self, _: &Launched) -> Result<()> {
        Ok(AGENTS.lock().unwrap().drain(..).try_for_each(|mut agent| agent.wait().map(drop))?)
    }
}

fn main() -> ExitCode {
    let mut registry = Registry::default();
    registry.register("children", || Children);
    let mut runtimes = runtime::Registry::default();
    runtimes.register("mine", &["torch"], |earlier| {
        let mut mine = Runtime::default();
        mine.env
            .insert("MINE".to_owned(), earlier.own("torch").ok_or("no torch")?.fixed["WORLD_SIZE"].clone());
        Ok(mine)
    });
    if std::env::var_os(AS_RUNYARD).is_some() {
        // SAFETY: no thread has been started.
        return unsafe { runyard::cli::main(registry, runtimes) };
    }
    let (home, project) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let program = std::env::current_exe().unwrap();
    std::env::set_current_dir(&project).unwrap();

    let runyard = |arguments: &[&str]| {
        let mut command = Command::new(&program);
        command
            .args(arguments)
            .env(AS_RUNYARD, "1")
            .env("RUNYARD_HOME", home.path())
            .env_remove("RUNYARD_BACKEND");
        let output = command.stderr(Stdio::inherit()).output().unwrap();
        assert!(output.status.success(), "{arguments:?}");
        String::from_utf8(output.stdout).unwrap()
    };
    assert!(runyard(&["backends"]).starts_with("children"));
    assert_eq!(runyard(&["run", "printenv", "VIA"]), "children\n");
    assert_eq!(runyard(&["run", "--runtime", "mine", "printenv", "MINE", "RANK"]), "1\n0\n");

    let client = Client::new(Home::at(&home).unwrap(), registry).with_binary(&program);
    let mut submission = Submission::default();
    submission.backend = Some("children".to_owned());
    let status = client.submit(&Job::new(["sh", "-c", "exit 7"]), &submission).unwrap().wait().unwrap();
    assert_eq!((status.backend.as_str(), status.exit_code), ("children", Some(7)));
    println!("a registered backend works from the command line and from a client");
    ExitCode::SUCCESS
}
