//! The order in which runtimes are initialised, and what they add up to.

use std::sync::{Arc, Mutex};

use runyard_core::job::Env;
use runyard_core::plan::Placement;
use runyard_core::runtime::{Position, Registry, Runtime};
use runyard_core::yaml::Source;
use runyard_core::{Invalid, Plan};

type Calls = Arc<Mutex<Vec<String>>>;

/// Each runtime notes its call, and has its name as a setup line. One called `bad` fails.
fn registry(graph: &[(&str, &[&str])]) -> (Registry, Calls) {
    let (mut registry, calls) = (Registry::default(), Calls::default());
    for (name, depends) in graph {
        let (own, calls) = (name.to_string(), calls.clone());
        let needed: Vec<String> = depends.iter().map(ToString::to_string).collect();
        registry.register(name, depends, move |earlier| {
            assert!(needed.iter().all(|name| earlier.own(name).is_some()), "{own} came too early");
            calls.lock().unwrap().push(own.clone());
            let mut runtime = Runtime::default();
            runtime.setup.push(own.clone());
            if own == "bad" { Err("no licence".into()) } else { Ok(runtime) }
        });
    }
    (registry, calls)
}

fn plan(job: &str) -> Result<Plan, Invalid> {
    Plan::new(&Source::new("job", job).parse()?, "id", Placement::new("/".as_ref(), "/out".as_ref()).unwrap())
}

#[test]
fn each_is_initialised_once_after_its_dependencies_in_one_order() {
    let graph: &[(&str, &[&str])] = &[
        ("top", &["right", "left"]),
        ("left", &["base"]),
        ("right", &["base"]),
        ("base", &[]),
        ("unused", &[]),
    ];
    for _ in 0..20 {
        let (registry, calls) = registry(graph);
        let runtimes = registry.initialise(["left", "TOP", "left"]).unwrap();
        assert_eq!(*calls.lock().unwrap(), ["base", "left", "right", "top"]);
        assert_eq!(runtimes.resolve("top").unwrap().setup, ["base", "right", "left", "top"]);
    }
}

#[test]
fn a_chain_may_be_of_any_length() {
    let names: Vec<String> = (0..50_000).map(|link| format!("link{link}")).collect();
    let depends: Vec<[&str; 1]> = names[1..].iter().map(|next| [next.as_str()]).collect();
    let mut graph: Vec<(&str, &[&str])> =
        names.iter().zip(&depends).map(|(name, next)| (&**name, &next[..])).collect();
    let broken = registry(&graph).0.initialise(["link0"]).unwrap_err().message;
    assert!(broken.contains("link9 -> ... -> link49990") && broken.len() < 400, "{broken}");

    graph.push(("link49999", &[]));
    let whole = registry(&graph).0.initialise(["link0"]).unwrap().resolve("link0").unwrap();
    assert!(whole.setup.iter().eq(names.iter().rev()));
}

#[test]
fn errors_show_the_chain() {
    let error = |graph: &[(&str, &[&str])]| registry(graph).0.initialise(["a"]).unwrap_err().to_string();
    assert_eq!(
        error(&[("a", &["b"]), ("b", &["plain", "bad"]), ("bad", &[])]),
        "the runtime `bad`, which is needed by a -> b -> bad, cannot be initialised: no licence"
    );
    assert_eq!(
        error(&[("a", &["b"]), ("b", &["troch"])]),
        "unknown runtime `troch`, which is needed by a -> b -> troch\n  help: did you mean `torch`?"
    );
    assert!(error(&[("a", &["b"]), ("b", &["c"]), ("c", &["b"])]).contains("in a cycle: a -> b -> c -> b"));
    assert!(error(&[("a", &["a"])]).contains("in a cycle: a -> a"));
}

#[test]
fn a_definition_adds_to_its_namesake_and_has_the_last_word() {
    let job = "command: x\nruntimes:\n  torch:\n    depends: torch\n    env: {OMP_NUM_THREADS: 4, RANK: 'r{rank}', \
               AT: '{master_endpoint} {{rank}} ${rank} {\"a\": {nodes}} {output_dir}', LOGS: '{output_dir}/logs'}";
    let role = &plan(job).unwrap().roles[0];
    assert_eq!(serde_json::to_string(&role.env).unwrap(), r#"{"OMP_NUM_THREADS":"4","LOGS":"/out/logs"}"#);
    let at = Position {
        run_id: "id",
        output_dir: "/out",
        role: "default",
        rank: 5,
        world_size: 6,
        local_rank: 1,
        procs: 2,
        node_rank: 2,
        nodes: 3,
        master: "[::1]:7".parse().unwrap(),
        first: "::1".parse().unwrap(),
        restarts: 0,
        max_restarts: 0,
    };
    let own = role.runtime.variables(&at, &Env::new());
    assert_eq!([&own["RANK"], &own["WORLD_SIZE"], &own["MASTER_ADDR"]], ["r5", "6", "::1"]);
    assert_eq!(own["AT"], "[::1]:7 {rank} ${rank} {\"a\": 3} /out");
}

#[test]
fn what_cannot_work_is_refused_at_its_key() {
    for (job, field, words) in [
        ("roles: {a: {command: x, runtime: jaxx}}", "roles.a.runtime", "did you mean `jax`"),
        ("command: x\nruntimes: {a: {env: {R: '{rnak}'}}}", "runtimes.a.env.R", "did you mean {rank}"),
        (
            "command: x\nruntime: a\nruntimes: {a: {depends: [mpi, xgboost]}}",
            "runtimes.a.depends",
            "`mpi` and `xgboost`",
        ),
        ("command: [/opt/bin/mpirun, x]\nruntime: mpi", "command", "--runtime mpirun"),
        ("command: x\nruntime: mpi\nrestart_scope: worker", "restart_scope", "cannot restart alone"),
        ("command: x\nruntime: tensorflow\nnodes: 300\nprocs: 8", "procs", "room for 2048"),
    ] {
        let invalid = plan(job).unwrap_err();
        assert_eq!(invalid.field.join("."), field);
        assert!(invalid.to_string().contains(words), "{invalid}");
    }
}
