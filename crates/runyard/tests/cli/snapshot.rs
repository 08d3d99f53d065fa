//! The code that travels with a run. Every remote backend takes it the same way.

use std::path::Path;

use crate::harness::Sandbox;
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
    dry_run(&sandbox, &["train.py", "--data=data/set.json"])
        .expect(0)
        .says("add it with `--include data/set.json`");
    assert_eq!(
        dry_run(&sandbox, &["--include", "data/*.json", "train.py", "--data=data/set.json", "."])
            .expect(0)
            .stderr,
        ""
    );
    dry_run(&sandbox, &["--include", "dta", "train.py"]).expect(2).says("matches no file");
}

#[test]
fn a_queued_job_runs_and_imports_the_code_as_it_was() {
    let Some(mut target) = target() else { return };
    target.sandbox.set("PYTHONPATH", &target.sandbox.dir.join("lib").to_string_lossy());
    let sandbox = &target.sandbox;
    // What an editable install leaves in site-packages.
    let origin = serde_json::json!({"url": format!("file://{}", sandbox.dir.display()).replace(' ', "%20"), "dir_info": {"editable": true}});
    sandbox.write("lib/project-1.dist-info/direct_url.json", &origin.to_string());
    sandbox.write("pyproject.toml", "");
    sandbox.write(".gitignore", "ignored\n");
    for name in ["ignored", ".git/config", "env/pyvenv.cfg"] {
        sandbox.write(name, "");
    }
    let write = |version: &str| {
        sandbox.write("lib/helper.py", &format!("version = '{version}'"));
        sandbox.write("src/project.py", &format!("version = '{version}'"));
        sandbox.write("main.py", &format!("import helper, os, project\nprint('{version}', helper.version, project.version, *sorted(os.listdir()))"))
    };
    let main = write("old");
    let id = target.start(&["-d", "-o", "flags=--hold", &main.to_string_lossy()]).finish().id();
    write("new");
    sandbox.shell(&format!("scontrol release {}", sandbox.status(&id)["backend_id"])).finish().expect(0);
    assert_eq!(
        sandbox.run(&["logs", "-f", &id]).expect(0).stdout,
        "old old old .gitignore lib main.py pyproject.toml src\n"
    );
}

#[test]
fn what_a_run_wrote_to_relative_paths_outlives_new_code_and_rm() {
    let Some(target) = target() else { return };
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
