//! What ditask's flags mean. `python/tests/test_ditask.py` also compares the platforms with DI-engine's own parsers.

use runyard_compat::ditask::{AttachmentSpec, Ditask, DitaskSpec, Flags, LaunchScope, Layout, Platform};
use runyard_core::yaml::Source;
use runyard_core::{Invalid, Job};

const HERE: LaunchScope = LaunchScope::All { nodes: None, is_remote: false };
const REMOTE: LaunchScope = LaunchScope::All { nodes: None, is_remote: true };

fn layout(
    flags: &str,
    spec: Option<&str>,
    platform: Option<Platform>,
    scope: LaunchScope,
) -> Result<Layout, Invalid> {
    let flags: Flags = Source::new("flags", flags).parse()?;
    let spec = spec.map(|spec| DitaskSpec::parse(&Source::new("spec", spec))).transpose()?;
    Ditask { flags, platform, spec, scope, here: "/home/me/pong".into(), has_redis_url: false }.layout()
}

/// One line for each worker: its id, where it listens, and what it attaches to.
fn workers(layout: Result<Layout, Invalid>) -> Vec<String> {
    let shown = |attachment: &AttachmentSpec| match attachment {
        AttachmentSpec::Ranks(first, end) => format!(" {first}..{end}"),
        AttachmentSpec::Address(address) => format!(" {address}"),
    };
    let all = layout.unwrap().nodes.into_iter().flat_map(|node| node.workers);
    all.map(|it| {
        let attached: String = it.attach_to.iter().map(shown).collect();
        format!("{} {}{attached}", it.id, it.listen.as_deref().unwrap_or("-"))
    })
    .collect()
}

fn task_of(platform: Platform, variables: &str) -> Result<LaunchScope, Invalid> {
    let variable = |name: &str| variables.split(' ').find_map(|it| it.strip_prefix(name)?.strip_prefix('='));
    platform.position(|name| variable(name).map(Into::into)).map(LaunchScope::Task)
}

#[test]
fn one_command_counts_up_or_takes_lists() {
    let here = |flags| workers(layout(flags, None, None, HERE));
    assert_eq!(here("{}"), ["0 tcp://:50515"]);
    assert_eq!(
        here("{parallel_workers: 3, topology: mesh, node_ids: '7', address: '::1'}"),
        ["7 tcp://[::1]:50515", "8 tcp://[::1]:50516 0..1", "9 tcp://[::1]:50517 0..2"]
    );
    assert_eq!(
        here(
            "{parallel_workers: 3, topology: star, node_ids: '5, 3,1,9', ports: '81,80,90', attach_to: 'ipc:///a'}"
        ),
        ["5 tcp://:81 ipc:///a", "3 tcp://:80 0..1 ipc:///a", "1 tcp://:90 0..1 ipc:///a"]
    );
    assert_eq!(here("{parallel_workers: 2, protocol: ipc, ports: ''}"), ["0 ipc://", "1 ipc://"]);
    assert_eq!(here("{mq_type: redis, redis_host: db, attach_to: 'tcp://a:1'}"), ["0 -"]);
}

#[test]
fn the_module_is_named_after_the_package() {
    let entry = |flags| {
        let mut job = Job::default();
        layout(flags, None, None, HERE).unwrap().apply_to(&mut job).unwrap();
        job.command.unwrap().words()[2..].join(" ")
    };
    assert_eq!(entry("{}"), "pong.main ./");
    assert_eq!(entry("{package: code/agent/}"), "agent.main ./code/agent");
    assert_eq!(entry("{package: ../agent.zip}"), "agent.main /home/me/agent.zip");
    assert_eq!(entry("{package: /home/me/pong/a, main: b.c.train}"), "b.c.train ./a");
}

#[test]
fn a_backend_gets_a_node_for_each_task() {
    let spec = r#"{"type": "k8s", "tasks": [
        {"node_ids": 20, "attach_to": "$node.11"}, {"node_ids": 10, "ports": 9000}, {"labels": ["a", "b"]}]}"#;
    let flags = "{parallel_workers: 2, topology: star, labels: c}";
    assert_eq!(
        workers(layout(flags, Some(spec), None, REMOTE)),
        [
            "20 - 3..4",
            "21 - 0..1 3..4",
            "10 tcp://:9000 0..2",
            "11 tcp://:9001 2..3 0..2",
            "4 - 0..2",
            "5 - 4..5 0..2"
        ]
    );
    let local = layout(flags, Some(spec), None, HERE).unwrap();
    assert_eq!(local.nodes[2].workers[1].listen.as_deref(), Some("tcp://:50520"));
    assert_eq!(Vec::from_iter(local.nodes.iter().map(|node| node.labels.join("+"))), ["c", "c", "a+b"]);
}

#[test]
fn a_slurm_task_finds_the_others_from_its_variables() {
    let on_slurm = |variables: &str| {
        let scope = task_of(Platform::Slurm, variables)?;
        layout("{topology: mesh}", None, Some(Platform::Slurm), scope)
    };
    let uneven =
        "SLURM_NTASKS=6 SLURM_NODELIST=gpu[09-10],r[1-2]n[3] SLURM_TASKS_PER_NODE=2(x2),1(x2) SLURM_PROCID=3";
    assert_eq!(
        workers(on_slurm(uneven)),
        [
            "3 tcp://*:15152 tcp://gpu09:15151 tcp://gpu09:15152 tcp://gpu10:15151 tcp://r1n3:15151 tcp://r2n3:15151"
        ]
    );
    assert_eq!(on_slurm(uneven).unwrap().nodes[0].workers[0].dials, 3);
    let error = |variables: &str| on_slurm(variables).unwrap_err().message;
    assert_eq!(error(""), "SLURM_PROCID is not set");
    assert_eq!(
        error(&format!("{uneven} SLURMD_NODENAME=gpu09")),
        "task 3 is on gpu09, where the others expect gpu10"
    );
    for range in ["1-999999999".to_owned(), "0".repeat(70_000) + "9-10"] {
        assert_eq!(error(&uneven.replace("09-10", &range)), "cannot make sense of SLURM_NODELIST");
    }
    assert_eq!(
        error(&uneven.replace("PROCID=3", "PROCID=6")),
        "SLURM_PROCID is 6, but there are only 6 task(s)"
    );
}

#[test]
fn bad_flags_and_specs_are_named() {
    for (flags, spec, message) in [
        ("{parallel_workers: 3, ports: '1,2'}", None, "2 ports are too few for 3 workers"),
        ("{parallel_workers: 3, node_ids: '1,2'}", None, "2 node ids are too few for 3 workers"),
        ("{parallel_workers: 2, node_ids: '1,1'}", None, "two workers would have node id 1"),
        ("{parallel_workers: 2, ports: '5,5'}", None, "two workers would have port 5"),
        ("{parallel_workers: 2, ports: '65535'}", None, "counting up reaches port 65536"),
        ("{parallel_workers: 0}", None, "a node cannot have 0 parallel workers"),
        ("{ports: http}", None, "`http` is not a port"),
        ("{main: train}", None, "`train` names no function in a module"),
        ("{attach_to: '10.0.0.4:50515'}", None, "cannot attach to `10.0.0.4:50515`"),
        ("{mq_type: kafka}", None, "unknown --mq-type `kafka`"),
        ("{mq_type: redis}", None, "--mq-type redis needs a server"),
        ("{mq_type: redis, redis_host: ':pass@db'}", None, "--redis-host takes a host alone"),
        ("{startup_interval: -1}", None, "the startup interval cannot be -1"),
        ("{}", Some(r#"{"tasks": []}"#), "the spec has no task"),
        ("{}", Some(r#"{"tasks": [{"lables": "a"}]}"#), "lables"),
        ("{}", Some(r#"{"tasks": [{"attach_to": "$node.3"}]}"#), "no worker has the node id of `$node.3`"),
        (
            "{parallel_workers: 2}",
            Some(r#"{"tasks": [{"node_ids": 3}, {}]}"#),
            "two workers would have node id 3",
        ),
    ] {
        let error = layout(flags, spec, None, HERE).unwrap_err();
        assert!(error.message.contains(message) && error.help.is_some(), "{flags}: {error}");
    }
    let three = LaunchScope::All { nodes: Some(3), is_remote: true };
    let error = layout("{}", Some(r#"{"tasks": [{}]}"#), None, three).unwrap_err();
    assert_eq!(error.message, "the spec has 1 task(s), and 3 are being started");
}
