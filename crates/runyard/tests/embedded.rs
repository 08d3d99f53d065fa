//! A program with a backend and a runtime of its own. Given RUNYARD_TEST_EMBEDDED it is `runyard`; otherwise it tests itself.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Child, Command, ExitCode, Stdio};
use std::sync::Mutex;

use runyard::backends::{Capabilities, Description, Health, Launched, Nodes, Request, Submitted};
use runyard::core::job::Options;
use runyard::core::record::Home;
use runyard::core::runtime::{self, Runtime};
use runyard::{Backend, Client, Environment, Job, Registry, Result, Submission, Urgency};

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
            let mut command = request.environment.command(&words[0]);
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

/// A client with a project, a home and a PATH of its own, on which each program says what it was given.
fn client_called(who: &str, project: &Path) -> Client {
    let programs = [
        ("git", "echo \"$WHO ${OURS-alone}\""),
        ("login", "echo \"$WHO ${OURS-alone}\" >\"$0.said\"; exit 1"),
        ("sbatch", "echo \"$WHO ${OURS-alone} $(pwd)\" >&2; exit 1"),
        ("runyard-backend-echo", "echo \"$WHO ${OURS-alone} $(pwd)\" >&2; exit 1"),
    ];
    for folder in ["bin", ".git", "config/teams"] {
        std::fs::create_dir_all(project.join(folder)).unwrap();
    }
    for (name, line) in programs {
        let path = project.join("bin").join(name);
        std::fs::write(&path, format!("#!/bin/sh\n{line}\n")).unwrap();
        std::fs::set_permissions(&path, std::fs::Permissions::from_mode(0o755)).unwrap();
    }
    std::fs::write(
        project.join("config/teams/default.yaml"),
        format!("default:\n  env: {{TEAM: of-{who}}}\n"),
    )
    .unwrap();
    let path = format!("{}/bin:/usr/bin:/bin", project.display());
    let variables = [
        ("KUBECONFIG", "kubeconfig"),
        ("WHO", who),
        ("PATH", &path),
        ("RUNYARD_HOME", "home"),
        ("RUNYARD_BACKEND", "local"),
        (AS_RUNYARD, "1"),
    ];
    let client =
        Client::in_environment(Environment::new(variables, project).unwrap(), Registry::default()).unwrap();
    client.with_binary(std::env::current_exe().unwrap())
}

fn keeps_to_its_environment(who: &str, client: &Client) {
    let project = client.environment().folder().unwrap();
    let given = format!("{who} alone {}", project.display());
    let mut job =
        Job::new(["sh", "-c", "echo \"$WHO ${OURS-alone} $(pwd) $TEAM\" >$RUNYARD_OUTPUT_DIR/said"]);
    job.in_place = true;
    let mut run = client.submit(&job, &Submission::default()).unwrap();
    let status = run.wait().unwrap();
    assert_eq!((status.exit_code, status.commit), (Some(0), Some(format!("{who} alone"))));
    assert!(status.dir.starts_with(project.join("home")));
    run.copy(Path::new("said"), Path::new("copy")).unwrap();
    assert_eq!(std::fs::read_to_string(project.join("copy")).unwrap(), format!("{given} of-{who}\n"));

    let mut submission = Submission::default();
    for backend in ["slurm", "echo"] {
        submission.backend = Some(backend.to_owned());
        let refusal = client.submit(&job, &submission).err().unwrap().to_string();
        assert!(refusal.contains(&given), "{refusal}");
    }
    let server = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let kubeconfig = serde_json::json!({
        "current-context": "it",
        "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
        "clusters": [{"name": "it", "cluster": {"server": format!("http://{}", server.local_addr().unwrap())}}],
        "users": [{"name": "it", "user": {"exec": {"command": "login"}}}],
    });
    std::fs::write(project.join("kubeconfig"), kubeconfig.to_string()).unwrap();
    assert!(!client.registry().find(Some("kubernetes")).unwrap().build().probe(&Options::new()).usable);
    assert_eq!(std::fs::read_to_string(project.join("bin/login.said")).unwrap(), format!("{who} alone\n"));

    job.secrets.push("OURS".to_owned());
    let refusal = client.dry_run(&job, &Submission::default()).unwrap_err().to_string();
    assert!(refusal.contains("the secret OURS is not set"), "{refusal}");
    assert_eq!(client.list().unwrap().runs.len(), 1);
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
    // SAFETY: no thread has been started.
    unsafe { std::env::set_var("OURS", "from the process") };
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

    let projects = ["ada", "bob"].map(|who| (who, tempfile::tempdir().unwrap()));
    let clients = projects.each_ref().map(|(who, project)| (who, client_called(who, project.path())));
    std::thread::scope(|scope| {
        for (who, client) in &clients {
            scope.spawn(|| keeps_to_its_environment(who, client));
        }
    });
    println!("two clients in one process each keep to their own variables and folder");
    ExitCode::SUCCESS
}
