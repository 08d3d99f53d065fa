//! The registry, and plugins that behave and misbehave.

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::harness::{Sandbox, eventually, processes_with};

/// Notes each operation in the file `calls`. `cases` come before the usual answers.
fn plugin(sandbox: &Sandbox, path: &str, cases: &str) {
    let script = format!(
        r#"#!/bin/sh
operation=$(sed 's/.*"operation":"\([a-z]*\)".*/\1/')
echo "$operation" >> calls
reply() {{ echo '{{"protocol": 1, '"$1}}"; }}
case $operation in
{cases}
describe) reply '"result": {{"summary": "From {path}", "options": [{{"name": "queue", "type": "text", "help": "Where to wait"}}]}}';;
render) reply '"result": "rendered by {path}"';;
submit) reply '"result": {{"backend_id": "7"}}, "warnings": ["the queue is long"]';;
*) reply '"result": null';;
esac
"#
    );
    sandbox.write(path, &script);
}

/// PATH starts with the project's folders `one` and `two`.
fn sandbox() -> Sandbox {
    let mut sandbox = Sandbox::new();
    let path =
        format!("{0}/one:{0}/two:{0}/one:.:{1}", sandbox.dir.display(), std::env::var("PATH").unwrap());
    sandbox.set("PATH", &path);
    sandbox
}

fn names(sandbox: &Sandbox, flags: &[&str]) -> Vec<String> {
    let listed = sandbox.run(&[&["backends", "--json"], flags].concat()).expect(0).json();
    listed.as_array().unwrap().iter().map(|entry| entry["name"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn plugins_are_listed_first_in_path_order_and_not_started() {
    let sandbox = sandbox();
    assert_eq!(names(&sandbox, &[])[..2], ["local", "docker"]);
    assert!(names(&sandbox, &["--no-builtins"]).is_empty());
    for (folder, name) in
        [("one", "z"), ("one", "m"), ("two", "a"), ("two", "z"), ("one", "m~"), (".", "here")]
    {
        plugin(&sandbox, &format!("{folder}/runyard-backend-{name}"), "");
    }
    sandbox.write("one/runyard-backend-text", "not executable");
    sandbox.write("one/runyard-backend-folder/file", "");
    assert_eq!(names(&sandbox, &[])[..5], ["m", "z", "a", "local", "docker"]);
    assert_eq!(names(&sandbox, &["--no-builtins"]), ["m", "z", "a"]);
    sandbox.run(&["run", "-b", "local", "true"]).expect(0);
    assert!(!sandbox.dir.join("calls").exists());

    let rendered =
        |flags: &[&str]| sandbox.run(&[&["run", "--dry-run"], flags, &["true"]].concat()).expect(0).stdout;
    assert_eq!(rendered(&[]).trim(), "rendered by one/runyard-backend-m");
    assert_eq!(rendered(&["-b", "z"]).trim(), "rendered by one/runyard-backend-z");
    sandbox.run(&["run", "-b", "dokcer", "true"]).expect(2).says("did you mean `docker`?");
}

#[test]
fn a_plugin_wins_a_clash_but_not_the_runs_of_the_built_in() {
    let sandbox = sandbox();
    let id = sandbox.run(&["run", "-d", "sleep", "1000"]).id();
    plugin(&sandbox, "one/runyard-backend-local", "");
    sandbox.run(&["cancel", &id]).expect(0);
    assert!(!sandbox.dir.join("calls").exists());
    assert_eq!(names(&sandbox, &[]).iter().filter(|name| *name == "local").count(), 1);
    assert!(sandbox.run(&["backends", "local"]).expect(0).stdout.contains("From one/"));
}

#[test]
fn options_are_shown_with_their_types_and_checked() {
    let sandbox = sandbox();
    plugin(&sandbox, "one/runyard-backend-p", "");
    let first = |name| sandbox.run(&["backends", name, "--json"]).expect(0).json()["options"][0].clone();
    assert_eq!((&first("p")["name"], &first("p")["type"]), (&json!("queue"), &json!("text")));
    assert_eq!(first("docker")["choices"], json!(["missing", "always", "never"]));
    sandbox.run(&["run", "-o", "qeue=a", "true"]).expect(2).says("did you mean `queue`?");
    assert!(sandbox.has_no_runs());
}

#[test]
fn what_a_plugin_observes_becomes_the_runs_status() {
    let sandbox = sandbox();
    plugin(&sandbox, "one/runyard-backend-p", r#"observe) reply "\"result\": $(cat answer)";;"#);
    let id = sandbox.run(&["run", "-d", "true"]).says("warning: the queue is long").id();
    let status = |answer: Value| {
        sandbox.write("answer", &answer.to_string());
        sandbox.status(&id)
    };
    let pending = status(json!([{"nodes": "pending", "reason": "third in line"}]));
    assert_eq!((&pending["reason"], &pending["backend_id"]), (&json!("third in line"), &json!("7")));
    assert_eq!(status(json!([{"nodes": "unknown", "reason": "busy"}]))["reason"], "cannot ask p: busy");
    assert!(status(json!([]))["reason"].as_str().unwrap().contains("0 answer(s) about 1 run(s)"));
    let ended = status(json!([{"nodes": "gone", "cause": {"kind": "preempted", "message": "outbid"}}]));
    assert_eq!((&ended["state"], &ended["cause"]["kind"]), (&json!("failed"), &json!("preempted")));
    assert!(sandbox.read("calls").ends_with("observe\nrelease\n"));
}

#[test]
fn a_refusal_is_shown_in_the_plugins_words() {
    let sandbox = sandbox();
    for (invalid, code) in [(true, 2), (false, 125)] {
        let error = json!({"message": "no such queue", "help": "try `fast`", "invalid": invalid});
        plugin(&sandbox, "one/runyard-backend-p", &format!(r#"submit) reply '"error": {error}';;"#));
        sandbox.run(&["run", "true"]).expect(code).says("no such queue").says("help: try `fast`");
        assert!(sandbox.has_no_runs() && sandbox.read("calls").ends_with("submit\n"));
    }
}

#[test]
fn a_plugin_that_misbehaves_is_named_and_asked_to_clear_up() {
    let mut sandbox = sandbox();
    sandbox.set("RUNYARD_PLUGIN_TIMEOUT", "4s");
    for (conduct, words) in [
        ("echo Traceback >&2; exit 3", "failed (exit status: 3)\n  | Traceback"),
        ("kill -KILL $$", "SIGKILL"),
        ("echo hello", "printed \"hello\", which is not one JSON object"),
        ("true", "printed \"\""),
        ("yes", "printed more than 16 MiB"),
        (r#"echo '{"protocol": 2}'"#, "spoke protocol 2, and this runyard speaks 1\n  help: upgrade runyard"),
        (r#"reply '"result": {}'"#, "missing field `backend_id`"),
        ("LEFT=$PWD sleep 1000", "gave no reply within 4s"),
    ] {
        plugin(&sandbox, "one/runyard-backend-p", &format!("submit) {conduct};;"));
        sandbox.run(&["run", "true"]).expect(125).says("one/runyard-backend-p, asked to submit").says(words);
        assert!(sandbox.has_no_runs() && sandbox.read("calls").ends_with("submit\nrelease\n"), "{conduct}");
    }
    let left = format!("LEFT={}", sandbox.dir.display());
    eventually("the plugin's child to end", || processes_with(&left).is_empty().then_some(()));
}

#[test]
fn ctrl_c_stops_a_slow_submission() {
    let sandbox = sandbox();
    plugin(&sandbox, "one/runyard-backend-p", "submit) touch waiting; sleep 1000;;");
    let running = sandbox.start(&["run", "true"]);
    eventually("the submission", || sandbox.dir.join("waiting").exists().then_some(()));
    running.signal(Signal::SIGINT);
    running.finish().expect(130);
    assert!(sandbox.has_no_runs() && sandbox.read("calls").ends_with("submit\nrelease\n"));
}

#[test]
fn doctor_judges_each_plugin_by_itself() {
    let sandbox = sandbox();
    sandbox.write("one/runyard-backend-broken", "#!/no/such/interpreter\n");
    // A child that it leaves running does not hold up the reply.
    let probe =
        r#"probe) sleep 20 & echo $! > child; reply '"result": {"usable": true, "detail": "fine"}';;"#;
    plugin(&sandbox, "one/runyard-backend-good", probe);
    let finding = sandbox.run(&["doctor", "good", "--json"]).expect(0).json();
    sandbox.shell("kill $(cat child)").finish().expect(0);
    assert_eq!(finding[0]["detail"], "fine");
    assert!(sandbox.run(&["doctor", "broken"]).expect(1).stdout.contains("could not be started"));
}
