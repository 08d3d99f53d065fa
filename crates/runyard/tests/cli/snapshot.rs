//! The code that travels with a run. Every remote backend takes it the same way.

use std::path::Path;

use nix::sys::signal::Signal;

use crate::harness::{Sandbox, eventually};
use crate::slurm::target;

fn dry_run(sandbox: &Sandbox, arguments: &[&str]) -> crate::harness::Finished {
    sandbox.run(&[&["run", "-b", "slurm", "--dry-run"], arguments].concat())
}

#[test]
fn a_snapshot_past_its_limit_names_the_biggest_files() {
    let sandbox = Sandbox::new();
    sandbox.write("small.py", "");
    std::fs::File::create(sandbox.dir.join("model.pt")).unwrap().set_len(1 << 30).unwrap();
    dry_run(&sandbox, &["small.py"])
        .expect(2)
        .says("limit of 256MiB")
        .says("1.0 GiB  model.pt")
        .says(".gitignore");
    sandbox.write(".gitignore", "\u{feff}*.pt\r\n");
    dry_run(&sandbox, &["small.py"]).expect(0);
}

#[test]
fn an_argument_that_names_a_file_left_out_gets_a_warning() {
    let sandbox = Sandbox::new();
    sandbox.write(".gitignore", "data/\n");
    sandbox.write("data/set.json", "");
    sandbox.write("train.py", "");
    assert_eq!(dry_run(&sandbox, &["train.py", "--data=data/set.json", "."]).expect(0).stderr, "");
    sandbox.write("job.yaml", "{command: [train.py, --data=data/set.json], exclude: [data]}");
    dry_run(&sandbox, &["-f", "job.yaml"]).expect(0).says("add it with `--include data/set.json`");
    assert_eq!(dry_run(&sandbox, &["--include", "data/*.json", "-f", "job.yaml"]).expect(0).stderr, "");
    dry_run(&sandbox, &["--include", "dta", "train.py"]).expect(2).says("matches no file");
}

#[test]
#[ignore = "needs Slurm"]
fn a_queued_job_runs_and_imports_the_code_as_it_was() {
    let mut target = target();
    target.sandbox.set("PYTHONPATH", &target.sandbox.dir.join("lib").to_string_lossy());
    let sandbox = &target.sandbox;
    // What an editable install leaves in site-packages.
    let origin = serde_json::json!({"url": format!("file://{}", sandbox.dir.display()).replace(' ', "%20"), "dir_info": {"editable": true}});
    sandbox.write("lib/project-1.dist-info/direct_url.json", &origin.to_string());
    sandbox.write("pyproject.toml", "");
    sandbox.write(".gitignore", "ignored\n_version.py\n");
    for name in ["ignored", ".git/config", "env/pyvenv.cfg"] {
        sandbox.write(name, "");
    }
    let write = |version: &str| {
        sandbox.write("lib/helper.py", &format!("version = '{version}'"));
        sandbox.write("src/project.py", "from _version import version");
        sandbox.write("src/_version.py", &format!("version = '{version}'"));
        sandbox.write("main.py", &format!("import helper, os, project\nprint('{version}', helper.version, project.version, *sorted(os.listdir()))"))
    };
    let main = write("old");
    let id = target.start(&["-d", "-o", "flags=--hold", &main.to_string_lossy()]).finish().id();
    write("new");
    sandbox.shell(&format!("scontrol release {}", sandbox.status(&id)["backend_id"])).finish().expect(0);
    assert_eq!(
        sandbox.run(&["logs", "-f", &id]).expect(0).stdout,
        "old old old .gitignore ignored lib main.py pyproject.toml src\n"
    );
}

#[test]
#[ignore = "needs Slurm"]
fn what_a_run_wrote_to_relative_paths_outlives_new_code_and_rm() {
    let target = target();
    let sandbox = &target.sandbox;
    sandbox.write("step.sh", "#!/bin/sh\nmkdir -p saved; echo $RUNYARD_ATTEMPT >> saved/checkpoint");
    target.start(&["./step.sh"]).finish().expect(0).says("relative paths lead into the snapshot");
    sandbox.run(&["resume", "last", "--new-code"]).expect(0);
    let removed = sandbox.run(&["rm", "last", "--json"]).expect(0).json();
    let rescued = Path::new(removed["rescued"].as_str().unwrap());
    assert_eq!(std::fs::read_to_string(rescued.join("saved/checkpoint")).unwrap(), "0\n1\n");
    assert!(!rescued.join("step.sh").exists() && !sandbox.dir.join("saved").exists());

    target.start(&["--in-place", "./step.sh"]).finish().expect(0);
    assert_eq!(sandbox.read("saved/checkpoint"), "0\n");
}

/// Commits all that git does not ignore in `folder`, and returns the commit.
pub fn commit_all(sandbox: &Sandbox, folder: &str) -> String {
    let git = "git -c user.name=t -c user.email=t@example.org";
    let line =
        format!("cd '{folder}' && git init -q && git add . && {git} commit -qm first && git rev-parse HEAD");
    sandbox.shell(&line).finish().id()
}

#[test]
#[ignore = "needs Slurm"]
fn the_code_is_what_git_sees_whatever_is_ignored_above_the_repository() {
    let target = target();
    let sandbox = &target.sandbox;
    sandbox.write("../.gitignore", "*\n");
    sandbox.write(".gitignore", "data/\n*.bin\n");
    // Of this size, a file that did not travel would be a link.
    let large = "x".repeat(2 << 20);
    for name in ["data/forced", "module/tracked.bin", "untracked", "ignored.bin"] {
        sandbox.write(name, &large);
    }
    commit_all(sandbox, "module");
    sandbox
        .shell("git init -q && git add -f data/forced && ln -s \"$PWD/untracked\" absolute")
        .finish()
        .expect(0);
    let script = "head -c 3 absolute; echo";
    let id = target.start(&["-d", "-o", "flags=--hold", "sh", "-c", script]).finish().id();
    sandbox.write("untracked", "edited");
    sandbox.shell(&format!("scontrol release {}", sandbox.status(&id)["backend_id"])).finish().expect(0);
    let logs = sandbox.run(&["logs", "-f", &id]).expect(0);
    assert_eq!(logs.stdout, "xxx\n");
    let code = sandbox.home.join("runs").join(id).join("code");
    let is_copy = |name: &str| code.join(name).symlink_metadata().unwrap().is_file();
    assert_eq!(
        ["data/forced", "module/tracked.bin", "untracked", "ignored.bin"].map(is_copy),
        [true, true, true, false]
    );
}

#[test]
fn a_repository_of_dotfiles_that_ignores_everything_is_not_the_projects() {
    let sandbox = Sandbox::new();
    sandbox.write("../.gitignore", "*\n");
    sandbox.shell("git init -q ..").finish().expect(0);
    sandbox.write("large.py", &"#".repeat(2_000));
    dry_run(&sandbox, &["-o", "snapshot_limit=1KiB", "large.py"]).expect(2).says("KiB  large.py");
}

#[test]
#[ignore = "needs Slurm"]
fn credentials_travel_only_where_include_names_them() {
    let target = target();
    let sandbox = &target.sandbox;
    let key = format!("-----BEGIN PRIVATE KEY-----\n{}\n", "hunter2".repeat(20));
    for name in
        [".env", ".env.prod", ".netrc", ".ssh/config", "conf/.aws/credentials", "conf/tls.pem", "deploy_key"]
    {
        sandbox.write(name, &key);
    }
    sandbox.write(".env.example", "hunter2");
    commit_all(sandbox, ".");
    sandbox.shell("git config http.extraHeader hunter2").finish().expect(0);
    let found =
        |flags: &[&str]| target.start(&[flags, &["grep", "-Rl", "hunter2", "."]].concat()).finish().expect(0);
    let plain = found(&["--include", "*", "--include", "conf/"])
        .says("left out of the snapshot: .env, .env.prod, .netrc");
    assert_eq!(plain.says("conf/tls.pem").sorted_lines(), ["./.env.example"]);
    let named = found(&["--include", ".env", "--include", ".ssh"]);
    assert_eq!(named.sorted_lines(), ["./.env", "./.env.example", "./.ssh/config"]);
    target.start(&["cat", ".netrc"]).finish().expect(1).says("send it with `--include .netrc`");
}

#[test]
#[ignore = "needs Slurm"]
fn a_snapshot_that_was_cut_short_is_never_run() {
    let target = target();
    let sandbox = &target.sandbox;
    let write =
        |version: &str| (0..3_000).for_each(|number| drop(sandbox.write(&format!("many/{number}"), version)));
    let count = ["sh", "-c", "cat many/* | sort | uniq -c | tr -d ' '; exit 1"];
    let has_begun_to_copy = || {
        let records = std::fs::read_dir(sandbox.home.join("runs")).into_iter().flatten().flatten();
        let mut drafts = records.flat_map(|record| std::fs::read_dir(record.path())).flatten().flatten();
        drafts.any(|draft| draft.path().join("code/many/0").exists()).then_some(())
    };
    write("old\n");
    let first = target.start(&count);
    eventually("the copy", || has_begun_to_copy().or(first.has_said("relative paths").then_some(())));
    first.signal(Signal::SIGKILL);
    first.finish();
    sandbox.run(&["wait", "last"]);
    let resumed = sandbox.run(&["resume", "last"]);
    assert!(resumed.stdout == "3000old\n" || resumed.expect(2).stderr.contains("no whole snapshot"));
    sandbox.run(&["rm", "--output", "last"]).expect(0);

    assert_eq!(target.start(&count).finish().stdout, "3000old\n");
    write("new\n");
    for signal in [Signal::SIGINT, Signal::SIGKILL] {
        let second = sandbox.start(&["resume", "last", "--new-code"]);
        eventually("the copy", || has_begun_to_copy().or(second.has_said("relative paths").then_some(())));
        second.signal(signal);
        second.finish();
        sandbox.run(&["wait", "last"]);
        let seen = sandbox.run(&["resume", "last"]).expect(1).stdout;
        assert!(seen == "3000old\n" || seen == "3000new\n", "{seen}");
    }
    assert_eq!(sandbox.run(&["resume", "last", "--new-code"]).expect(1).stdout, "3000new\n");
}

#[test]
#[ignore = "needs Slurm"]
fn new_code_keeps_what_a_worker_added_to_a_file_of_the_project() {
    let target = target();
    let sandbox = &target.sandbox;
    sandbox.write("results.csv", "header\n");
    sandbox.write("settings", "a\n");
    sandbox.write("gone", "");
    target
        .start(&["sh", "-c", "echo row | tee -a results.csv >>settings; cat results.csv settings; ls gone"])
        .finish()
        .expect(0);
    sandbox.write("settings", "b\n");
    std::fs::remove_file(sandbox.dir.join("gone")).unwrap();
    let again = sandbox
        .run(&["resume", "last", "--new-code"])
        .expect(2)
        .says("both you and the run changed settings");
    assert_eq!(again.stdout, "header\nrow\nrow\nb\nrow\n");
    sandbox.run(&["cp", "last:settings.before-new-code.1", "kept"]).expect(0);
    assert_eq!(sandbox.read("kept"), "a\nrow\n");
}
