//! Bad input exits 2, names the cause and the fix, and starts nothing.

use crate::harness::Sandbox;

#[test]
fn bad_flags_and_programs() {
    let sandbox = Sandbox::new();
    sandbox.write("train.py", "");
    sandbox.write("plain.sh", "echo");
    sandbox.write("job.yaml", "");
    for (arguments, advice) in [
        ("-j 0x2 train.py", "from 1 to 4096, as in 2x4"),
        ("-j 2xfast train.py", "gpu, cpu or auto"),
        ("-j 300x1 train.py", "at most 256 nodes"),
        ("-j 1xgpu train.py", "1 GPU(s) are needed"),
        ("--time 10 train.py", "10s, 10m or 10h"),
        ("--memory 3bananas train.py", "512M"),
        ("--time 500us train.py", "finer than a millisecond"),
        ("--restart 3 train.py", "--restarts"),
        ("-e NAME train.py", "KEY=VALUE"),
        ("-b locl train.py", "did you mean `local`?"),
        ("-o partition=a train.py", "unknown local option `partition`"),
        ("--image x train.py", "-b docker"),
        ("--mount /a:/b train.py", "without a container"),
        ("--secret UNSET_TOKEN train.py", "export UNSET_TOKEN"),
        ("trian.py", "did you mean `train.py`?"),
        ("no-such-program-anywhere", "no-such-program-anywhere"),
        ("plain.sh", "chmod +x plain.sh"),
        ("job.yaml", "write `-f job.yaml`"),
        ("-b slurm trian.py", "did you mean `train.py`?"),
        ("-f none.yaml", "cannot read none.yaml"),
        ("-f /dev/zero", "limit of 1 MiB"),
        ("-f /dev/null", "no command"),
        ("", "PROGRAM"),
    ] {
        let arguments: Vec<&str> = ["run"].into_iter().chain(arguments.split_whitespace()).collect();
        let mut command = sandbox.command(&arguments);
        crate::harness::Running::start(command.env("CUDA_VISIBLE_DEVICES", ""))
            .finish()
            .expect(2)
            .says(advice);
    }
    assert!(sandbox.has_no_runs());
}

#[test]
fn a_job_files_mistakes_show_their_line() {
    let sandbox = Sandbox::new();
    sandbox.write("train.py", "");
    sandbox.write("key.yaml", "command: [train.py]\nrestart: 3\n");
    insta::assert_snapshot!(sandbox.run(&["run", "-f", "key.yaml"]).expect(2).stderr, @"
    error: unknown key `restart`
     --> key.yaml:2:1
      |
    2 | restart: 3
      | ^^^^^^^
      help: did you mean `restarts`?
    ");
    sandbox.write(
        "program.yaml",
        "roles:\n  a: {command: [touch, started]}\n  b:\n    after: [a]\n    command: [trian.py]\n",
    );
    sandbox
        .run(&["run", "-f", "program.yaml"])
        .expect(2)
        .says("program.yaml:5:")
        .says("did you mean `train.py`?");
    sandbox.run(&["run", "-f", "program.yaml", "-j", "2"]).expect(2).says("several roles");
    assert!(sandbox.has_no_runs() && !sandbox.dir.join("started").exists());
}

#[test]
fn a_secret_given_with_its_value_is_not_echoed() {
    let refusal =
        Sandbox::new().run(&["run", "--secret", "TOKEN=hunter2", "true"]).expect(2).says("export TOKEN");
    assert!(!refusal.stderr.contains("hunter2"));
}

#[test]
fn an_unwritable_home_names_the_variable() {
    let mut sandbox = Sandbox::new();
    sandbox.set("RUNYARD_HOME", "/dev/null/home");
    sandbox.run(&["run", "true"]).expect(125).says("set RUNYARD_HOME");
}
