//! `setup` lines, which each node runs once.

use crate::harness::{Sandbox, eventually, processes_with, require};

#[test]
fn lines_run_once_a_node_and_their_variables_reach_every_attempt() {
    let mut sandbox = Sandbox::new();
    sandbox.set("DOOMED", "inherited");
    sandbox.write("tools/python3", "#!/bin/sh\necho \"$WORDS|$PLAIN|${DOOMED-unset}|$RANK\"\nkill -0 $HELPER && [ -e again ] || ! touch again");
    sandbox.write("train.py", "");
    sandbox.write(
        "job.yaml",
        r#"
command: [train.py]
restarts: 1
env: {WORDS: "it's", PLAIN: job}
setup:
  - echo "$RUNYARD_ROLE" >> count; echo setting up
  - greet() { export WORDS="$WORDS  $1"; }
  - greet "a
    b" # a comment
  - export PATH=$PWD/tools:$PATH RANK=9; unset DOOMED
  - sleep 1000 & export HELPER=$!
"#,
    );
    let finished = sandbox.run(&["run", "-f", "job.yaml"]).expect(0).says("setting up\n");
    assert_eq!(finished.stdout, "it's  a b|job|unset|0\n".repeat(2));
    assert_eq!(sandbox.read("count"), "default\n");
    assert_eq!(
        processes_with(&format!("RUNYARD_RUN_ID={}", sandbox.status("last")["id"].as_str().unwrap())),
        [0; 0]
    );

    sandbox.run(&["run", "-j", "2x3", "--setup", "echo >> nodes", "true"]).expect(0);
    assert_eq!(sandbox.read("nodes"), "\n\n");
}

#[test]
fn a_failing_line_is_the_cause_and_uses_no_restart() {
    let sandbox = Sandbox::new();
    for (line, code, words) in [
        (
            "echo first; echo no such module >&2; (exit 3)",
            3,
            "(exit 3)` exited with status 3: no such module",
        ),
        ("false\ntouch reached", 1, "`false; touch reached` exited with status 1"),
        ("echo 'unclosed", 2, "`echo 'unclosed` exited with status 2"),
        ("exit", 125, "`exit` ended the shell"),
        ("kill -9 $$", 137, "`kill -9 $$` failed: killed by SIGKILL"),
    ] {
        let arguments =
            ["run", "-j", "2", "--restarts", "2", "--setup", "true", "--setup", line, "touch", "reached"];
        sandbox.run(&arguments).expect(code).says(words);
        let status = sandbox.status("last");
        assert_eq!((&status["cause"]["kind"], &status["restarts"]), (&"start".into(), &0.into()));
        assert!(!sandbox.dir.join("reached").exists());
    }
}

#[test]
fn an_agent_obeys_while_a_line_runs() {
    let sandbox = Sandbox::new();
    let id = sandbox
        .run(&["run", "-d", "-j", "2x1", "--setup", "echo slow; touch begun; sleep 1000", "true"])
        .id();
    eventually("the line to begin", || sandbox.dir.join("begun").exists().then_some(()));
    sandbox.run(&["cancel", &id]).expect(0);
    assert_eq!(sandbox.status(&id)["state"], "cancelled");
    assert_eq!(processes_with(&format!("RUNYARD_RUN_ID={id}")), [0; 0]);
    assert!(sandbox.run(&["logs", &id]).expect(0).stderr.contains("slow\n"), "what it had printed is kept");
}

#[test]
#[ignore = "needs Lmod"]
fn module_load_works_although_module_is_a_shell_function() {
    let lmod = require("RUNYARD_TEST_LMOD");
    let mut sandbox = Sandbox::new();
    let modules = sandbox.dir.join("modules");
    sandbox.write("modules/cuda/12.lua", "setenv('CUDA_HOME', '/opt/cuda-12')");
    sandbox.set("MODULESHOME", &lmod);
    sandbox.set("MODULEPATH", modules.to_str().unwrap());
    let run = |line| sandbox.run(&["run", "--setup", line, "printenv", "CUDA_HOME"]);
    assert_eq!(run("module load cuda").expect(0).stdout, "/opt/cuda-12\n");
    run("module load rocm").expect(1).says("`module load rocm` exited with status 1: Lmod has detected");
}
