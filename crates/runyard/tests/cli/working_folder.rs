//! What workers can read at relative paths, and what becomes of what they write there.

use serde_json::json;

use crate::conformance::Target;
use crate::harness::{Finished, Sandbox};
use crate::snapshot::commit_all;
use crate::sweeps::column;

/// Too large to be copied.
fn large(letter: &str) -> String {
    letter.repeat(2 << 20)
}

impl Target {
    pub fn files_at_relative_paths_are_found_by_cp(&self) {
        let sandbox = &self.sandbox;
        sandbox.write("out/readme", "the project's");
        let script = r#"mkdir -p out/deep; echo a >out/deep/model; echo b >"$RUNYARD_OUTPUT_DIR/kept""#;
        self.start(&["sh", "-c", script]).finish().expect(0);
        assert!(sandbox.status("last")["work_dir"].is_string());
        sandbox.run(&["cp", "last:out/deep/model", "../model"]).expect(0);
        sandbox.run(&["cp", "last:out", "../copy"]).expect(0);
        sandbox.run(&["cp", "last:kept", "../kept"]).expect(0);
        assert_eq!(
            ["../model", "../copy/deep/model", "../kept"].map(|name| sandbox.read(name)),
            ["a\n", "a\n", "b\n"]
        );
        sandbox.run(&["cp", "last:out/absent", ".."]).expect(2);
        assert_eq!(sandbox.dir.join("out/deep").exists(), !self.takes_snapshot);
    }

    pub fn a_worker_knows_its_commit(&self) {
        let sandbox = &self.sandbox;
        sandbox.write("a", "");
        let commit = commit_all(sandbox, ".");
        // The nodes' image has no git, so this reads what `git rev-parse HEAD` would.
        let script = r#"cat ".git/$(cut -d' ' -f2 .git/HEAD)"; test -d .git/objects"#;
        assert_eq!(self.start(&["sh", "-c", script]).finish().id(), commit);
        let status = sandbox.status("last");
        assert_eq!(status["commit"], commit);
        assert_eq!(shlex::split(status["command"].as_str().unwrap()).unwrap(), ["sh", "-c", script]);
    }

    pub fn points_keep_their_own_files_and_their_code(&self) {
        let sandbox = &self.sandbox;
        sandbox.write("point.sh", "#!/bin/sh\necho old $1 >>result\n");
        let name = format!("own{}", std::process::id());
        let sweep = |flags: &[&str]| {
            self.sweep(
                &[&["--json", "--name", &name, "--max-parallel", "1"], flags, &["./point.sh", "{x}"]]
                    .concat(),
            )
        };
        let running = sweep(&["--grid", "x=1,2"]);
        running.wait_for("2 submitted", 1);
        sandbox.write("point.sh", "#!/bin/sh\necho new $1 >>result\n");
        running.finish().expect(0);
        sweep(&["--grid", "x=1,2,3"]).finish().expect(2).says("\n  point.sh\n");
        let status = sweep(&["--grid", "x=1,2,3", "--keep-code"]).finish().expect(0).json();
        let result = |place: usize| {
            sandbox
                .run(&["cp", &format!("{}:result", status["points"][place]["id"].as_str().unwrap()), ".."])
                .expect(0);
            sandbox.read("../result")
        };
        assert_eq!([0, 1, 2].map(result), ["old 1\n", "old 2\n", "old 3\n"]);
        assert!(!sandbox.dir.join("result").exists());
    }
}

/// Reads ignored files of each kind, and changes them in each way.
const CHANGES: &str = r#"
import os, pathlib, shutil, subprocess
assert open("data/meta.pkl").read() == "small" and open("data/train.bin").read(2) == "tt"
assert len(list(pathlib.Path("images").rglob("*.png"))) == 2100
assert not os.path.exists("images/cache") and os.path.getsize("out/a.pt") == 2 << 20
open("data/meta.pkl", "w").write("mine")
open("out/a.pt", "w").write("mine")
with open("out/b.pt", "r+") as file:
    file.write("mine")
subprocess.run("echo mine >>out/c.pt; ln -s out/d.pt latest; echo mine >latest", shell=True, check=True)
os.truncate("out/e.pt", 1)
assert subprocess.run("echo mine >>/dev/stdin", shell=True, stdin=open("data/train.bin"), stderr=subprocess.DEVNULL).returncode
os.replace("out/a.pt", "out/f.pt")
subprocess.run("cd images/cat; echo mine >1.png", shell=True, check=True)
os.unlink("2.png", dir_fd=os.open("images/dog", os.O_RDONLY | os.O_DIRECTORY))
os.mkdir(pathlib.Path("images").resolve() / "cache")
open("images/cat/0.png", "w").write("mine")
shutil.rmtree("images/dog")
print(open("out/b.pt").read(5), os.path.getsize("out/c.pt") - (2 << 20), len(os.listdir("images/cat")))
"#;

fn with_ignored_files(sandbox: &Sandbox) {
    sandbox.write(".gitignore", "*.pkl\n*.bin\nout/\nimages/\n");
    sandbox.write("changes.py", CHANGES);
    sandbox.write("data/prepare.py", "");
    sandbox.write("data/meta.pkl", "small");
    sandbox.write("data/train.bin", &large("t"));
    "abcdef".chars().for_each(|name| drop(sandbox.write(&format!("out/{name}.pt"), &large("p"))));
    (0..2_100)
        .for_each(|n| drop(sandbox.write(&format!("images/{}/{}.png", ["cat", "dog"][n % 2], n / 2), "i")));
}

fn reads_ignored_files_and_changes_only_its_own(sandbox: &Sandbox, run: impl Fn() -> Finished) {
    with_ignored_files(sandbox);
    let project =
        || sandbox.shell("find . -type d; find . -type f | sort | xargs cat | cksum").finish().stdout;
    let before = project();
    for _ in 0..2 {
        run().expect(0);
        let id = sandbox.run(&["list", "--json"]).json()[0]["id"].as_str().unwrap().to_owned();
        assert_eq!(sandbox.run(&["logs", &id]).stdout, "minep 5 1050\n");
        assert_eq!(project(), before);
        let removed = sandbox.run(&["rm", &id, "--json"]).expect(0).json();
        let kept = format!(r#"cd "{}" && find . ! -type d"#, removed["rescued"].as_str().unwrap());
        let kept = sandbox.shell(&kept).finish().expect(0);
        assert_eq!(
            kept.sorted_lines().join(" "),
            "./data/meta.pkl ./images/cat/0.png ./images/cat/1.png ./latest ./out/b.pt ./out/c.pt ./out/d.pt ./out/e.pt ./out/f.pt"
        );
    }
}

#[test]
fn a_local_point_reads_ignored_files_and_changes_only_its_own() {
    let sandbox = Sandbox::new();
    reads_ignored_files_and_changes_only_its_own(&sandbox, || {
        sandbox.run(&["sweep", "--grid", "x=1", "changes.py", "{x}"])
    });
}

#[test]
#[ignore = "needs Slurm"]
fn a_run_on_slurm_reads_ignored_files_and_changes_only_its_own() {
    let target = crate::slurm::target();
    reads_ignored_files_and_changes_only_its_own(&target.sandbox, || target.start(&["changes.py"]).finish());
}

#[test]
#[ignore = "needs Docker"]
fn a_run_in_docker_reads_ignored_files_and_changes_only_its_own() {
    let target = crate::docker::target();
    reads_ignored_files_and_changes_only_its_own(&target.sandbox, || target.start(&["changes.py"]).finish());
}

#[test]
#[ignore = "needs Kubernetes"]
fn a_pod_fails_by_name_for_an_ignored_input_and_may_overwrite_an_ignored_output() {
    let target = crate::kubernetes::target();
    with_ignored_files(&target.sandbox);
    let script = "open('out/a.pt', 'w').write('x')\ntry: print(open('data/meta.pkl').read() if __import__('os').path.getsize('data/meta.pkl') else 'empty')\nexcept OSError: print('default')";
    let failed = target
        .start(&["python3", "-c", script])
        .finish()
        .expect(128 + nix::libc::SIGIO)
        .says("send it with `--include data/meta.pkl`");
    assert_eq!(failed.stdout, "");
    let sizes = "import os; print(os.path.getsize('data/meta.pkl'), os.lstat('data/train.bin').st_size)";
    assert_eq!(target.start(&["python3", "-c", sizes]).finish().id(), format!("5 {}", large("t").len()));
    assert_eq!(target.start(&["--include", "data/meta.pkl", "python3", "-c", script]).finish().id(), "small");
}

#[test]
#[ignore = "needs Kubernetes"]
fn a_pod_never_takes_what_it_has_appended_for_the_whole_of_an_ignored_file() {
    let target = crate::kubernetes::by_default();
    target.sandbox.write(".gitignore", "*.csv\n");
    ["results.csv", "fresh.csv"].iter().for_each(|name| drop(target.sandbox.write(name, "old")));
    let is_ended = |finished: Finished| {
        finished.expect(128 + nix::libc::SIGIO).says("send it with `--include results.csv`").stdout
    };
    assert_eq!(
        is_ended(target.start(&["python3", "-c", "open('results.csv', 'a+'); print(1)"]).finish()),
        ""
    );
    let script =
        "test $RUNYARD_ATTEMPT != 0 || { echo a | tee -a fresh.csv >>results.csv; echo b >fresh.csv; }
        cat fresh.csv; cat results.csv";
    assert_eq!(is_ended(target.start(&["sh", "-c", script]).finish()), "b\n");
    assert_eq!(is_ended(target.sandbox.run(&["resume", "last"])), "b\n");
}

#[test]
#[ignore = "needs Kubernetes"]
fn a_pod_adds_to_a_log_and_a_database_and_copies_its_folder_whatever_a_trial_has_left() {
    let target = crate::kubernetes::target();
    let script = "import shutil, sqlite3, sys
open('train.log', 'a').write('step')
base = sqlite3.connect('runs.db', isolation_level=None)
base.execute('create table if not exists t(a)'); base.execute('insert into t values(1)')
print(*base.execute('select count(*) from t').fetchone(), flush=True)
if sys.argv[1:]:
    shutil.copytree('.', '/tmp/backup'); print(len(open('/tmp/backup/.gitignore').readlines()), flush=True)
    open('/tmp/backup/old/other' + '.db').read()";
    target.sandbox.write(".gitignore", "*.log\n*.db\n");
    target.sandbox.write("job.py", script);
    target.sandbox.shell("python3 job.py; mkdir old; cp runs.db old/other.db").finish().expect(0);
    let failed = target.start(&["job.py", "copy"]).finish().expect(128 + nix::libc::SIGIO);
    assert_eq!(failed.says("cannot open /tmp/backup/old/other.db").stdout, "2\n2\n");
}

#[test]
#[ignore = "needs Slurm"]
fn ranks_on_several_nodes_append_to_one_copy_of_a_linked_file() {
    let target = crate::slurm::target();
    target.sandbox.write(".gitignore", "log\n");
    target.sandbox.write("log", &large("\n"));
    target.start(&["-j", "3x2", "sh", "-c", "echo $RANK >>log"]).finish().expect(0);
    target.sandbox.run(&["cp", "last:log", "../log"]).expect(0);
    assert_eq!(target.sandbox.read("../log").split_whitespace().count(), 6);
    assert_eq!(target.sandbox.read("log").trim(), "");
}

#[test]
fn programs_that_tell_links_from_files_get_files() {
    let sandbox = Sandbox::new();
    sandbox.write(".gitignore", "data\n");
    ["cp", "mv", "tar/a", "grep/a", "resolved"]
        .iter()
        .for_each(|name| drop(sandbox.write(&format!("data/{name}"), &large("x"))));
    let database = "import sqlite3; c = sqlite3.connect('data/db'); c.execute('create table if not exists t(a)'); c.execute('insert into t values(zeroblob(2000000))'); c.commit()";
    sandbox.write("database.py", database);
    sandbox.shell("python3 database.py").finish().expect(0);
    let script = r#"#!/bin/sh -e
out=$RUNYARD_OUTPUT_DIR
cp -a data/cp "$out"; mv data/mv "$out"; tar -c data/tar | tar -x -C "$out"; python3 database.py
python3 -c 'import pathlib; (pathlib.Path("data/resolved").resolve().parent / "cache").touch()'
grep -rl x data/grep; find "$out" -type f -size +1M | wc -l
"#;
    sandbox.write("job", script);
    let project = || sandbox.shell("find data -type f | sort | xargs cksum").finish().stdout;
    let before = project();
    let status = sandbox
        .run(&["sweep", "--json", "--grid", "x=1", "./job", "{x}"])
        .expect(0)
        .says("ignored files")
        .json();
    let id = status["points"][0]["id"].as_str().unwrap();
    assert_eq!((sandbox.run(&["logs", id]).stdout.as_str(), project()), ("data/grep/a\n3\n", before));
    let removed = sandbox.run(&["rm", id, "--json"]).json();
    let kept = sandbox
        .shell(&format!(r#"cd "{}"; find . ! -type d"#, removed["rescued"].as_str().unwrap()))
        .finish();
    assert_eq!(kept.sorted_lines(), ["./data/cache", "./data/db"]);
}

#[test]
fn huge_files_look_like_files_and_are_not_copied() {
    let sandbox = Sandbox::new();
    sandbox.write(".gitignore", "data\n");
    let huge = |name: &str| std::fs::File::create(sandbox.write(name, "")).unwrap().set_len(3 << 30).unwrap();
    // More than one call's worth of entries.
    (0..1_500).for_each(|n| huge(&format!("data/a-shard-with-a-long-name-{n}")));
    let script = r#"#!/bin/sh -e
find data -type f | sort -u | wc -l; find data -type f -size +2G | wc -l; find data -type l | wc -l
one=data/a-shard-with-a-long-name-7
test ! -L $one; tar -c $one | head -c 512 | tar -tv 2>/dev/null | awk '{print $3}'
python3 -c 'import os, sys; os.open(sys.argv[1], os.O_RDONLY | os.O_NOFOLLOW); open(os.path.realpath(sys.argv[1]) + ".1", "w")' $one
touch "$(realpath $one).2"
"#;
    sandbox.write("job", script);
    let status = sandbox.run(&["sweep", "--json", "--grid", "x=1", "./job", "{x}"]).expect(0).json();
    let point = &status["points"][0];
    assert_eq!(sandbox.run(&["logs", point["id"].as_str().unwrap()]).stdout, "1500\n1500\n0\n3221225472\n");
    let files = |folder: &std::path::Path| {
        std::fs::read_dir(folder.join("data"))
            .unwrap()
            .filter(|entry| !entry.as_ref().unwrap().path().is_symlink())
            .count()
    };
    assert_eq!([files(&sandbox.dir), files(point["work_dir"].as_str().unwrap().as_ref())], [1_500, 2]);
}

#[test]
fn a_process_that_ssh_starts_in_the_snapshot_finds_no_link() {
    let sandbox = Sandbox::new();
    sandbox.write(".gitignore", "model\n");
    sandbox.write("model", &large("x"));
    sandbox.write("bin/ssh", "#!/bin/sh\n");
    for (command, is_linked) in [("git-upload-pack x", true), ("cd $PWD; train", false)] {
        let script = format!(r#"bin/ssh host "{command}""#);
        let status =
            sandbox.run(&["sweep", "--json", "--grid", "x=1", "sh", "-c", &script, "{x}"]).expect(0).json();
        let model = std::path::Path::new(status["points"][0]["work_dir"].as_str().unwrap()).join("model");
        assert_eq!((model.is_symlink(), std::fs::read(model).unwrap().len()), (is_linked, 2 << 20));
    }
}

#[test]
#[ignore = "needs Slurm"]
fn what_srun_starts_cannot_write_to_the_project_either() {
    let target = crate::slurm::target();
    target.sandbox.write(".gitignore", "out\n");
    target.sandbox.write("out/model", &large("x"));
    let step = ["srun", "--overlap", "-n1", "sh", "-c", "wc -c <out/model; echo new >out/model"];
    assert_eq!(target.start(&step).finish().id(), (2 << 20).to_string());
    assert_eq!(target.sandbox.read("out/model").len(), 2 << 20);
}

#[test]
#[ignore = "needs Slurm"]
fn what_a_worker_wrote_above_its_snapshot_is_copied_and_outlives_rm() {
    let target = crate::slurm::target();
    let sandbox = &target.sandbox;
    sandbox.write(
        "job",
        "#!/bin/sh\nmkdir ../saved; echo a >../saved/model; echo b >../run.json; echo c >../../x; echo d >e",
    );
    target.start(&["./job"]).finish().expect(0);
    sandbox.run(&["cp", "last:../saved/model", "one"]).expect(0);
    sandbox.run(&["cp", "last:../secret", "."]).expect(2);
    sandbox.run(&["cp", "last:", "all"]).expect(0);
    let id = sandbox.status("last")["id"].take();
    assert_eq!(
        std::fs::read(sandbox.home.join("runs").join(id.as_str().unwrap()).join("code/e")).unwrap(),
        b"d\n"
    );
    let kept = sandbox.run(&["rm", "last", "--json"]).expect(0).json()["output_dir"].take();
    let name = sandbox.dir.parent().unwrap().file_name().unwrap().display();
    for folder in ["all", kept.as_str().unwrap()] {
        let files = sandbox.shell(&format!(r#"cd "{folder}/parent-folder"; grep -r ''"#)).finish();
        assert_eq!(
            files.sorted_lines(),
            [format!("{name}/run.json:b"), format!("{name}/saved/model:a"), "x:c".into()]
        );
    }
    assert_eq!(sandbox.read("one"), "a\n");
}

#[test]
#[ignore = "needs Slurm"]
fn an_environment_that_a_script_activates_imports_the_snapshots_code() {
    let target = crate::slurm::target();
    let sandbox = &target.sandbox;
    sandbox.write("src/kit.py", "print('old')");
    sandbox.write("go.sh", ". .venv/bin/activate; python -c 'import kit'");
    let install =
        r#"python3 -m venv --without-pip .venv; cd .venv/lib/*/site-packages; echo "$OLDPWD/src" >kit.pth"#;
    sandbox.shell(install).finish().expect(0);
    let id = target.start(&["-d", "-o", "flags=--hold", "sh", "go.sh"]).finish().id();
    sandbox.write("src/kit.py", "print('new')");
    sandbox.shell(&format!("scontrol release {}", sandbox.status(&id)["backend_id"])).finish().expect(0);
    assert_eq!(sandbox.run(&["logs", "-f", &id]).expect(0).stdout, "old\n");
}

#[test]
fn git_describes_a_snapshot_as_it_does_the_project() {
    let sandbox = Sandbox::new();
    sandbox.write("other/notes", "");
    sandbox.write("part/a", "1\n");
    commit_all(&sandbox, ".");
    sandbox.write("part/a", "2\n");
    let ask = "git rev-parse HEAD; git describe --tags; git branch --show-current; git diff --stat; git log --oneline";
    let here = sandbox.shell(&format!("git tag v1; cd part; {ask}")).finish().expect(0).stdout;
    sandbox
        .shell(&format!(r#"cd part; "$RUNYARD" sweep --grid x=1 sh -ec '{ask}' {{x}}"#))
        .finish()
        .expect(0);
    let id = column(&sandbox.status("last"), "/id")[0].take();
    assert_eq!(sandbox.run(&["logs", id.as_str().unwrap()]).stdout, here);
    assert_eq!(sandbox.run(&["rm", id.as_str().unwrap(), "--json"]).json()["rescued"], json!(null));
}

#[test]
fn cp_refuses_a_file_of_the_project_that_a_later_run_has_overwritten() {
    let sandbox = Sandbox::new();
    let first = sandbox.run(&["run", "--json", "sh", "-c", "echo 1 >model"]).expect(0).json()["id"].take();
    // The file's time of change is what tells.
    sandbox.run(&["run", "sh", "-c", "sleep 0.1; echo 2 >model"]).expect(0);
    sandbox
        .run(&["cp", &format!("{}:model", first.as_str().unwrap()), ".."])
        .expect(2)
        .says("has changed since the run ended");
}

#[test]
fn of_a_resume_and_an_rm_at_once_at_most_one_succeeds() {
    let sandbox = Sandbox::new();
    for round in 0..20 {
        let id = sandbox.run(&["run", "-d", "sh", "-c", "test $RUNYARD_ATTEMPT = 0 || exec sleep 1000"]).id();
        sandbox.run(&["wait", &id]).expect(0);
        let mut commands = [["resume", "-d", &id], ["rm", "--output", &id]];
        commands.rotate_left(round % 2);
        let codes = commands.map(|command| sandbox.start(&command)).map(|running| running.finish().code);
        assert_eq!(codes.iter().filter(|code| **code == Some(0)).count(), 1, "{codes:?}");
        sandbox.run(&["cancel", "--force", &id]);
    }
}

#[test]
fn a_walk_from_above_finds_every_file_of_a_linked_folder_and_an_import_costs_nothing() {
    let sandbox = Sandbox::new();
    with_ignored_files(&sandbox);
    let python = |count: &str| format!("python3 -c 'import json, os, pathlib; print({count})'");
    for (script, expected) in [
        (python(r#"len(list(pathlib.Path().rglob("*.png")))"#), "2100\n"),
        (python(r#"sum(name.endswith(".png") for _, _, names in os.walk(".") for name in names)"#), "2100\n"),
        ("find . -name '*.png' | wc -l".to_owned(), "2100\n"),
        ("tar -cf ../all.tar images && tar -tf ../all.tar | grep -c png".to_owned(), "2100\n"),
        ("find images -name '*.png' | wc -l".to_owned(), "2100\n"),
        (python(r#"len(os.listdir("images/cat"))"#), "1050\n"),
    ] {
        let status =
            sandbox.run(&["sweep", "--json", "--grid", "x=1", "sh", "-c", &script, "{x}"]).expect(0).json();
        assert_eq!(
            sandbox.run(&["logs", status["points"][0]["id"].as_str().unwrap()]).stdout,
            expected,
            "{script}"
        );
        let images = std::path::Path::new(status["points"][0]["work_dir"].as_str().unwrap()).join("images");
        assert_eq!(images.is_symlink(), script.contains("listdir"), "{script}");
    }
}

#[test]
#[ignore = "needs Slurm"]
fn a_path_above_the_folder_that_only_the_script_names_is_there_on_slurm() {
    let target = crate::slurm::target();
    target.sandbox.write("../corpus/7.txt", "seven");
    target
        .sandbox
        .write("job.py", "n = 7; print(open(f'../corpus/{n}.txt').read()); open('../corpus/cache', 'w')");
    assert_eq!(target.start(&["job.py"]).finish().id(), "seven");
    assert!(!target.sandbox.dir.join("../corpus/cache").exists());
}

#[test]
#[ignore = "needs Kubernetes"]
fn a_pod_takes_no_part_of_a_large_ignored_folder_for_the_whole() {
    let target = crate::kubernetes::target();
    with_ignored_files(&target.sandbox);
    for question in
        ["len(os.listdir('images/cat'))", "all(os.path.exists(f'images/dog/{n}.png') for n in range(1050))"]
    {
        let failed = target.start(&["python3", "-c", &format!("import os; print({question})")]).finish();
        assert_eq!(failed.expect(128 + nix::libc::SIGIO).says("send it with `--include images/").stdout, "");
    }
}

#[test]
#[ignore = "needs Docker"]
fn a_link_to_what_a_container_lacks_fails_by_name_until_that_is_mounted() {
    let target = crate::docker::target();
    let folder = target.sandbox.write("../corpus/a", "").parent().unwrap().canonicalize().unwrap();
    std::os::unix::fs::symlink(&folder, target.sandbox.dir.join("corpus")).unwrap();
    let ask = [
        "python3",
        "-c",
        "import os; list(os.walk('.')); print('walked', flush=True); print(os.path.exists('corpus/a'))",
    ];
    assert_eq!(
        target.start(&ask).finish().expect(128 + nix::libc::SIGIO).says("give it with `--mount ").stdout,
        "walked\n"
    );
    let mount = format!("--mount={0}:{0}", folder.display());
    assert_eq!(target.start(&[&[&*mount][..], &ask].concat()).finish().expect(0).stdout, "walked\nTrue\n");
}

#[test]
#[ignore = "needs Slurm"]
fn slurms_folder_of_submission_is_the_snapshot_and_an_inner_repository_has_its_own_commit() {
    let target = crate::slurm::target();
    target.sandbox.write("inner/a", "");
    let commit = commit_all(&target.sandbox, "inner");
    let script = r#"cd "$SLURM_SUBMIT_DIR"; echo x >wrote; git -C inner rev-parse HEAD"#;
    assert_eq!(target.start(&["sh", "-c", script]).finish().id(), commit);
    assert!(!target.sandbox.dir.join("wrote").exists());
}

#[test]
fn links_that_a_worker_made_to_its_files_lead_to_the_same_after_rm() {
    let sandbox = Sandbox::new();
    sandbox.write("settings", "given\n");
    let job = r#"mkdir saved; echo model >saved/5; ln -s "$PWD/saved/5" latest; ln -s ../settings saved/used
        ln -s "$PWD/latest" "$RUNYARD_OUTPUT_DIR/best"; ln -s "$PWD/saved" "$RUNYARD_OUTPUT_DIR/all""#;
    sandbox.write("job.sh", job);
    let id =
        sandbox.run(&["sweep", "--json", "--grid", "x=1", "sh", "job.sh", "{x}"]).expect(0).json()["points"]
            [0]["id"]
            .take();
    let kept = sandbox.run(&["rm", id.as_str().unwrap(), "--json"]).expect(0).json()["output_dir"].take();
    let read = sandbox.shell(&format!("cd {kept}; cat best all/5 all/used working-folder/latest")).finish();
    assert_eq!(read.expect(0).stdout, "model\nmodel\ngiven\nmodel\n");
}

#[test]
fn a_copy_with_links_in_it_needs_nothing_of_the_run() {
    let sandbox = Sandbox::new();
    let job = r#"echo w >w; ln -s "$PWD/w" to-w; work=$PWD; cd "$RUNYARD_OUTPUT_DIR"; mkdir ck export; echo m >ck/5
        ln -s "$PWD/ck/5" export/best; ln -s ../ck/5 export/last; ln -s "$work/w" export/w"#;
    sandbox.write("job.sh", job);
    let sweep = sandbox.run(&["sweep", "--json", "--grid", "x=1", "sh", "job.sh", "{x}"]).expect(0).json();
    let id = sweep["points"][0]["id"].as_str().unwrap();
    sandbox.run(&["cp", &format!("{id}:export"), "a"]).expect(0);
    sandbox.run(&["cp", &format!("{id}:"), "b"]).expect(0);
    sandbox.run(&["rm", "--output", id]).expect(0);
    let read = sandbox.shell("cat a/* b/export/* b/working-folder/to-w | tr -d '\\n'").finish();
    assert_eq!(read.stdout, "mmwmmww");
}

#[test]
fn a_second_copy_renews_the_first_and_leaves_no_stale_file_among_the_runs() {
    let sandbox = Sandbox::new();
    let copy_of = |script: &str| {
        sandbox
            .run(&["run", "sh", "-c", &format!(r#"cd "$RUNYARD_OUTPUT_DIR"; mkdir ck; {script}"#)])
            .expect(0);
        sandbox.run(&["cp", "last:", "copy"])
    };
    let files = || sandbox.shell("cd copy; ls -A; grep -r ''").finish().sorted_lines().join(" ");
    copy_of("echo a >ck/5").expect(0);
    copy_of("echo b | tee ck/5 >ck/10").expect(0);
    assert_eq!(files(), "ck ck/10:b ck/5:b");
    copy_of("echo c >ck/5").expect(2).says("ck/10 would be left");
    sandbox.run(&["cp", "last:ck", "copy"]).expect(2).says("ck/10 would be left");
    assert_eq!(files(), "ck ck/10:b ck/5:b");
}

#[test]
fn what_would_be_dropped_or_lost_in_a_container_is_refused() {
    let sandbox = Sandbox::new();
    let run = |rest: &str| {
        sandbox.shell(&format!(r#""$RUNYARD" run --dry-run -b docker --image i {rest}"#)).finish()
    };
    run(r#"true --out "$PWD/out""#).expect(2).says("write it as ./out");
    run(r#"--mount "$PWD:$PWD" true --out "$PWD/out""#).expect(0);
    run("-o devices=/dev/null -o devices=/dev/zero true").expect(2).says("`devices` is given twice");
}

#[test]
fn each_run_has_a_folder_of_its_own_in_the_chosen_place() {
    let sandbox = Sandbox::new();
    sandbox.write("results/notes.txt", "mine");
    let sweep = [
        "sweep",
        "--json",
        "--output-dir",
        "results",
        "--grid",
        "x=1,2",
        "sh",
        "-c",
        "echo {x} $(ls results) >{output_dir}/x",
    ];
    let points = sandbox.run(&sweep).expect(0).json()["points"].take();
    let ids = [0, 1].map(|point| points[point]["id"].as_str().unwrap());
    assert_eq!(ids.map(|id| sandbox.read(&format!("results/{id}/x"))), ["1 notes.txt\n", "2 notes.txt\n"]);
    // What the points wrote is no edit.
    assert_eq!(sandbox.run(&sweep).expect(0).json()["points"][0]["id"], ids[0]);

    let id = sandbox.run(&["run", "-d", "--output-dir", "results", "touch", "{output_dir}/made"]).id();
    sandbox.run(&["wait", &id]).expect(0);
    sandbox.run(&["cp", "last:made", "."]).expect(0);
    sandbox.run(&["rm", &id, "--output"]).expect(0);
    assert_eq!(std::fs::read_dir(sandbox.dir.join("results")).unwrap().count(), 3);
    sandbox
        .run(&["run", "--output-dir", "results/notes.txt", "true"])
        .expect(2)
        .says("a folder that you can write to");
}

#[test]
fn cp_replaces_no_link_or_pipe() {
    let sandbox = Sandbox::new();
    sandbox.run(&["run", "sh", "-c", "echo new >{output_dir}/file"]).expect(0);
    sandbox.shell("echo old >target; ln -s target link; mkfifo pipe").finish().expect(0);
    sandbox.run(&["cp", "last:file", "link"]).expect(0);
    assert_eq!(sandbox.read("target"), "new\n");
    sandbox.run(&["cp", "last:file", "pipe"]).expect(2).says("neither a file nor a folder");
}

#[test]
fn new_code_from_a_folder_that_has_moved_is_refused_and_the_old_stays() {
    let sandbox = Sandbox::new();
    sandbox.write("project/fail.sh", "echo ran; exit 3");
    let swept = sandbox.shell("cd project; $RUNYARD sweep --json --grid x=1 sh fail.sh {x}").finish().json();
    let id = swept["points"][0]["id"].as_str().unwrap();
    std::fs::rename(sandbox.dir.join("project"), sandbox.dir.join("moved")).unwrap();
    sandbox.run(&["resume", id, "--new-code"]).expect(2).says("is gone");
    sandbox.run(&["resume", id]).expect(3).prints("ran");
}
