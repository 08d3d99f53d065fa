//! A job file goes in; a plan, or an error that shows the line, comes out.

use std::path::Path;

use runyard_core::job::{Command, Procs, RestartScope};
use runyard_core::plan::Placement;
use runyard_core::yaml::Source;
use runyard_core::{Invalid, Job, Plan};

fn plan_of(source: &Source) -> Result<Plan, Invalid> {
    let placement = Placement::new(Path::new("/work"), Path::new("/out")).unwrap();
    Plan::new(&source.parse::<Job>()?, "id-1", placement).map_err(|invalid| source.locate(invalid))
}

fn plan(text: &str) -> Result<Plan, Invalid> {
    plan_of(&Source::new("job.yaml", text))
}

fn plan_bytes(bytes: &[u8]) -> Result<Plan, Invalid> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    plan_of(&Source::read(file.path())?)
}

#[test]
fn values_stay_as_typed() {
    let plan = plan(
        "command: [a.py, 007, 1.10, no, null, 1e3, '{run_id}']\nenv: {A: no, B: 007, C: 1.10, D: ~, E: , 7: 0x1F, F: null, G: 'null'}",
    );
    let role = &plan.unwrap().roles[0];
    let words = ["a.py", "007", "1.10", "no", "null", "1e3", "id-1"];
    assert_eq!(role.command, Command::Words(words.map(String::from).into()));
    let env: Vec<String> = role.env.iter().map(|(name, value)| format!("{name}={value}")).collect();
    assert_eq!(env, ["A=no", "B=007", "C=1.10", "E=", "7=0x1F", "G=null"]);
    let block = self::plan("command: [a]\nenv:\n  A:\n  B: null\n  C:\n").unwrap();
    assert_eq!(Vec::from_iter(block.roles[0].env.keys()), ["A", "C"]);
}

#[test]
fn roles_inherit_what_they_do_not_say() {
    let plan = plan(
        "procs: 2\nenv: {A: job, B: job}\nresources: {cpus: 4}\nroles:\n  a: {command: [x]}\n  \
         b: {command: [x], after: a, nodes: 3, procs: GPU, env: {B: role}, resources: {gpus: 1}, restart_scope: Worker}",
    )
    .unwrap();
    let [a, b] = &plan.roles[..] else { panic!("two roles") };
    assert_eq!((a.nodes, a.procs, a.restart_scope), (1, Procs::Count(2), RestartScope::Job));
    assert_eq!((b.nodes, b.procs, b.restart_scope), (3, Procs::Gpu, RestartScope::Worker));
    assert_eq!((b.env["A"].as_str(), b.env["B"].as_str()), ("job", "role"));
    assert_eq!((b.resources.cpus, &b.after), (a.resources.cpus, &vec!["a".to_owned()]));
    assert_eq!(plan.node_ranges().map(|(_, nodes)| nodes).collect::<Vec<_>>(), [0..1, 1..4]);
}

#[test]
fn a_plan_survives_json() {
    let plan = plan(
        "command: echo hi\ntime: 1-12:00:00\ngrace: 1500ms\nresources: {cpus: 0.5, gpus: 2, memory: 3GB}",
    )
    .unwrap();
    assert_eq!(serde_json::from_str::<Plan>(&serde_json::to_string(&plan).unwrap()).unwrap(), plan);
}

#[test]
fn files_as_people_save_them_give_the_same_plan() {
    let clean = "name: é\ncommand: |\n  echo a\n  echo b\nresources: {memory: 1G}\n";
    let expected = plan(clean).unwrap();
    let utf16: Vec<u8> = format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let json = r#"{"name": "\u00e9", "command": "echo a\necho b\n", "resources": {"memory": "1 GiB"}}"#;
    for bytes in [
        format!("\u{feff}{clean}").as_bytes(),
        clean.replace('\n', "\r\n").as_bytes(),
        format!("\n\n# note\n---\n{clean}\n\n").as_bytes(),
        &utf16,
        json.as_bytes(),
    ] {
        assert_eq!(plan_bytes(bytes).unwrap(), expected);
    }
    assert!(
        plan_bytes(b"command: x\nname: caf\xe9").unwrap_err().message.ends_with(":2: this is not UTF-8 text")
    );
}

#[test]
fn each_error_shows_its_line_and_a_fix() {
    for (text, line, words) in [
        ("command: [x]\nnodez: 2", 2, "did you mean `nodes`?"),
        ("name: é\ncommand: [x]\nresources:\n  GPUs: 2", 4, "did you mean `gpus`?"),
        ("command: [x]\ngpus: 1", 2, "put it under `resources`"),
        ("roles:\n  a: {command: [x], restarts: 1}", 2, "move it out of the role"),
        (
            "roles:\n  a: {command: [x]}\n  b: {command: [x], service: true, after: [a]}",
            3,
            "before the others",
        ),
        ("command: [x]\nnodes: [2]", 2, "a number of nodes"),
        ("command: [x]\nnodes: 0", 2, "from 1 to 4096"),
        ("command: [x]\n\nprocs: many", 3, "gpu, cpu or auto"),
        ("command: [x]\nrestarts: -1", 2, "from 0 to"),
        ("command: [x]\ntime: 30", 2, "30s, 30m or 30h"),
        ("command: [x]\ntime: 0s", 2, "leave it out"),
        ("command: [x]\nresources: {memory: 12 bananas}", 2, "200G"),
        ("command: [x]\nresources:\n  gpus: 0.5", 3, "ask for 1"),
        ("command: [x]\nenv: [A=1]", 2, "{key: value}"),
        ("command: [x]\nenv:\n  A=1: 2", 3, "NAME: value"),
        ("command: [x]\nenv: {A:1}", 2, "a space after the colon"),
        ("command:\u{a0}[x]", 1, "line 1 has a no-break space"),
        ("command: [x, {output_dir}]", 1, "quote it"),
        ("command: {a: b}", 1, "a list such as"),
        ("name: a\ncommand: []", 2, "name a program"),
        ("command: [x]\ncommand: [y]", 2, "given twice"),
        ("command: [x]\nruntime: troch", 2, "did you mean `torch`?"),
        ("command: [x]\nnodes: 4096\nprocs: 1024", 2, "limit of 65536"),
        ("command: [x]\nroles:\n  a: {command: [x]}", 1, "not both"),
        ("roles:\n  a: {command: [x]}\n  b: {nodes: 2}", 3, "add one"),
        ("roles:\n  a: {command: [x], service: maybe}", 2, "true or false"),
        ("roles:\n  a: {command: [x], service: true}", 1, "remove `service: true`"),
        (
            "roles:\n  fetch: {command: [x]}\n  b:\n    command: [x]\n    after: [fetsh]",
            5,
            "did you mean `fetch`?",
        ),
        ("roles:\n  a:\n    command: [x]\n    after: [b]\n  b: {command: [x], after: [a]}", 4, "a -> b -> a"),
        ("name: a\ncommand: \"x", 2, "not valid YAML"),
        ("command: x\nfinal_statuses: [0]", 2, "from 1 to 255"),
        ("// mine\n{\"command\": \"x\"}", 1, "line 1 starts with //"),
        ("```yaml\ncommand: x\n```", 1, "line 1 is a Markdown fence"),
    ] {
        let message = plan(text).unwrap_err().to_string();
        assert!(
            message.contains(&format!("job.yaml:{line}:")) && message.contains(words),
            "{text}\n{message}"
        );
    }
}

#[test]
fn merges_cannot_multiply_a_small_file() {
    let mut bomb = "env:\n  <<:\n  - &m0 {A: b}\n".to_owned();
    for level in 1..12 {
        bomb += &format!("  - &m{level} {{<<: [{}]}}\n", vec![format!("*m{}", level - 1); 9].join(", "));
    }
    assert!(plan_bytes(bomb.as_bytes()).unwrap_err().message.contains("limit"));
}
