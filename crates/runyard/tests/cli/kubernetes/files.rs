//! What workers write on Kubernetes outlasts their pods, with a claim or without.

use std::path::{Path, PathBuf};

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::{IMAGE, by_default, kubectl, objects_of, pod, target, wait_for_pod_log, with_image};
use crate::conformance::Target;
use crate::harness::{Sandbox, eventually, processes_with};
use crate::kubeflow::Namespace;

/// Each worker waits for `go` in its working folder.
pub const AWAIT: &str = "echo ready; until test -e go; do sleep 0.2; done; rm go";

pub fn last_id(target: &Target) -> String {
    target.sandbox.status("last")["id"].as_str().unwrap().to_owned()
}

/// The output folder and the working folder on this machine.
pub fn folders(target: &Target, id: &str) -> (PathBuf, PathBuf) {
    (target.sandbox.home.join("output").join(id), target.sandbox.home.join("runs").join(id).join("code"))
}

#[track_caller]
pub fn read(folder: &Path, name: &str) -> String {
    std::fs::read_to_string(folder.join(name)).unwrap_or_else(|error| panic!("{name}: {error}"))
}

#[track_caller]
fn copied(target: &Target, id: &str, path: &str) -> String {
    target.sandbox.run(&["cp", &format!("{id}:{path}"), "../copy"]).expect(0);
    target.sandbox.read("../copy")
}

/// Starts a run in the foreground, and kills its client once all `pods` are ready.
pub fn abandon(target: &Target, arguments: &[&str], pods: usize) -> String {
    let running = target.start(&[&["--no-stdin"], arguments].concat());
    running.wait_for("ready", pods);
    running.signal(Signal::SIGKILL);
    last_id(target)
}

pub fn let_go(id: &str, index: u32) {
    kubectl(&["exec", &pod(id, index), "--", "touch", "/runyard/code/go"], "");
}

#[test]
fn a_run_that_could_lose_its_files_is_refused() {
    let mut sandbox = Sandbox::new();
    sandbox.set("KUBECONFIG", "/nowhere");
    let place = ["-b", "kubernetes", "--image", IMAGE, "--dry-run"];
    for (command, danger) in [
        (&["run", "-d"][..], "it is detached"),
        (&["sweep", "-d", "--grid", "x=1,2"], "it is detached"),
        (&["run", "-j", "2x1", "--restarts", "1"], "share no folder"),
        (&["run", "-j", "1:2x1"], "share no folder"),
        (&["run", "--allocation-time", "1h"], "new pods"),
        (&["map", "-j", "2x1", "--range", "1-2"], "its tasks go on"),
    ] {
        let with = |flags: &[&str]| sandbox.run(&[command, &place, flags, &["echo", "{x}"]].concat());
        with(&[]).expect(2).says(danger).says("-o output_claim=NAME").says("--output-dir none");
        with(&["-o", "output_claim=runs"]).expect(0);
        with(&["--output-dir", "none"]).expect(0);
    }
    sandbox.run(&[&["run", "--restarts", "1"], &place[..], &["true"]].concat()).expect(0);
    assert!(sandbox.has_no_runs());
}

#[test]
fn the_only_other_output_folder_is_none() {
    let sandbox = Sandbox::new();
    sandbox.write("job.yaml", "{command: 'touch {output_dir}/kept', output_dir: none}");
    sandbox.run(&["run", "-f", "job.yaml"]).expect(0);
    sandbox.run(&["cp", "last:kept", "."]).expect(0);
    let folder = ["run", "-b", "kubernetes", "--image", "a", "--dry-run", "--output-dir", "/data", "true"];
    sandbox.run(&folder).expect(2).says("output_claim");
    sandbox.write("job.yaml", "{command: 'true', output_dir: 's3://bucket'}");
    sandbox.run(&["run", "-f", "job.yaml"]).expect(2).says("cannot be at the URL");
}

#[test]
#[ignore = "needs Kubernetes"]
fn a_failed_run_brings_every_pods_files_home_and_a_resume_finds_them() {
    let target = by_default();
    target.sandbox.write("notes.txt", "code\n");
    target.sandbox.write("untouched.txt", "code\n");
    let script = r#"out=$RUNYARD_OUTPUT_DIR
        if test -e notes.node1.txt; then cat $out/model.pt $out/model.node1.pt; test $RANK = 1 || echo later >$out/model.pt; exit; fi
        echo model $RANK >$out/model.pt; echo same >$out/config; echo rank $RANK >>notes.txt; mkdir -p a/b; echo $RANK >a/b/$RANK
        echo ready; test $RANK = 0 || exec sleep 1000; until test -e go; do sleep 0.2; done; rm go; exit 3"#;
    let running = target.start(&["-j", "2x1", "sh", "-c", script]);
    running.wait_for("ready", 2);
    let id = last_id(&target);
    assert_eq!(copied(&target, &id, "a/b/1"), "1\n", "from the second pod, while it runs");
    let (output, work) = folders(&target, &id);
    let changed = || std::fs::metadata(work.join("untouched.txt")).unwrap().modified().unwrap();
    let before = changed();
    let_go(&id, 0);
    running.finish().expect(3).says(&output.to_string_lossy());

    assert_eq!(read(&output, "model.pt") + &read(&output, "model.node1.pt"), "model 0\nmodel 1\n");
    assert_eq!(std::fs::read_dir(&output).unwrap().count(), 3, "the same file is kept once");
    assert_eq!(read(&work, "notes.txt") + &read(&work, "notes.node1.txt"), "code\nrank 0\ncode\nrank 1\n");
    assert_eq!((read(&work, "a/b/0") + &read(&work, "a/b/1"), changed()), ("0\n1\n".to_owned(), before));
    assert_eq!(copied(&target, &id, "config"), "same\n");
    target.expect_nothing_left();

    target.sandbox.run(&["resume", "-d", &id]).expect(2).says("it is detached");
    std::fs::File::create(output.join("large")).unwrap().set_len(33 << 20).unwrap();
    target.sandbox.run(&["resume", &id]).expect(2).says("can be sent back");
    std::fs::remove_file(output.join("large")).unwrap();
    let resumed = target.sandbox.run(&["resume", &id]).expect(0);
    assert!(resumed.stdout.contains("[1] model 0\n") && resumed.stdout.contains("[0] model 1\n"));
    assert_eq!(read(&output, "model.pt") + &read(&output, "model.node1.pt"), "later\nmodel 1\n");
}

#[test]
#[ignore = "needs Kubernetes"]
fn a_cancelled_run_brings_its_last_checkpoint_home() {
    let target = by_default();
    let script =
        "trap 'echo saved >$RUNYARD_OUTPUT_DIR/last; exit' TERM; echo ready; while :; do sleep 0.2; done";
    let running = target.start(&["sh", "-c", script]);
    running.wait_for("ready", 1);
    running.signal(Signal::SIGINT);
    running.finish().expect(130);
    assert_eq!(read(&folders(&target, &last_id(&target)).0, "last"), "saved\n");
    target.expect_nothing_left();
}

#[test]
#[ignore = "needs Kubernetes"]
fn files_wait_for_a_command_in_a_pod_that_has_no_gpu() {
    let target = by_default();
    let script = format!(
        "{AWAIT}; head -c 3000000 /dev/urandom >$RUNYARD_OUTPUT_DIR/model$RANK; cd $RUNYARD_OUTPUT_DIR; sha256sum model$RANK >/runyard/code/sum$RANK"
    );
    let id = abandon(&target, &["-j", "2x1", "--gpus", "1", "sh", "-c", &script], 2);
    (0..2).for_each(|index| let_go(&id, index));
    kubectl(&["wait", "--for=condition=complete", "--timeout=200s", &format!("job/{id}")], "");
    let selector = format!("runyard/run={id}");
    let living = kubectl(
        &["get", "pods", "-o", "json", "--field-selector=status.phase!=Succeeded", "-l", &selector],
        "",
    );
    assert!(living.contains(&format!("{id}-files")) && !living.contains("nvidia.com/gpu"), "{living}");
    // It stays until its replacement has the files.
    kubectl(&["delete", "pods", "--timeout=200s", "-l", &format!("job-name={id}-files")], "");

    target.sandbox.run(&["wait", &id]).expect(0);
    let (output, work) = folders(&target, &id);
    target.sandbox.write("../sums", &(read(&work, "sum0") + &read(&work, "sum1")));
    target.sandbox.run(&["cp", &format!("{id}:"), "../all"]).expect(0);
    assert!(output.join("model1").exists());
    let check = "cd ../all; sha256sum -c ../sums";
    assert_eq!(target.sandbox.shell(check).finish().expect(0).stdout, "model0: OK\nmodel1: OK\n");
    target.expect_nothing_left();
}

#[test]
#[ignore = "needs Kubernetes"]
fn a_pod_that_wrote_nothing_does_not_have_a_failed_runs_job_delete_the_others_files() {
    let target = by_default();
    let script = format!("test $RANK = 1 || echo saved >last; {AWAIT}; exit 3");
    let id = abandon(&target, &["-j", "2x1", "sh", "-c", &script], 2);
    let_go(&id, 1);
    kubectl(&["wait", "--for=condition=failed", "--timeout=200s", &format!("job/{id}")], "");
    assert_eq!(copied(&target, &id, "last"), "saved\n");
    assert_eq!(target.sandbox.status(&id)["warnings"], json!([]));
    target.expect_nothing_left();
}

#[test]
#[ignore = "needs Kubernetes"]
fn files_stay_in_their_pod_while_no_other_can_start() {
    let namespace = Namespace::new("full");
    namespace.kubectl(&["create", "quota", "one", "--hard=pods=1"]);
    let mut sandbox = Sandbox::new();
    sandbox.set("KUBECONFIG", &namespace.kubeconfig);
    let place = ["run", "-b", "kubernetes", "--image", IMAGE, "-o", &format!("namespace={}", namespace.name)];
    let running = sandbox
        .start(&[&place[..], &["--no-stdin", "sh", "-c", &format!("{AWAIT}; echo saved >last")]].concat());
    running.wait_for("ready", 1);
    running.signal(Signal::SIGKILL);
    let id = sandbox.status("last")["id"].as_str().unwrap().to_owned();
    namespace.kubectl(&["exec", &format!("job/{id}"), "--", "touch", "/runyard/code/go"]);
    namespace.kubectl(&[
        "wait",
        "--for=jsonpath={.spec.parallelism}=1",
        "--timeout=200s",
        &format!("job/{id}-files"),
    ]);
    sandbox.run(&["cp", "last:last", "."]).expect(0);
    assert_eq!(sandbox.read("last"), "saved\n");
}

#[test]
#[ignore = "needs Kubernetes"]
fn an_image_with_no_shell_needs_none_to_give_up_its_files() {
    let target = by_default();
    let target = with_image(target, "localhost/runyard-pause:test");
    // The journal of its tasks is the one file that this image can write.
    let helper = format!("helper_image={IMAGE}");
    let mut arguments = target.arguments(&["-o", &helper, "--range", "1-1", "/catatonit", "--version"]);
    arguments[0] = "map";
    target.sandbox.run(&arguments).expect(0);
    assert!(folders(&target, &last_id(&target)).0.join(".tasks").is_dir());
}

#[test]
#[ignore = "needs Kubernetes"]
fn a_run_that_wrote_nothing_does_not_wait_and_its_outcome_outlasts_keep() {
    let target = by_default();
    let id = abandon(&target, &["-o", "keep=1s", "sh", "-c", AWAIT], 1);
    let_go(&id, 0);
    let left = format!("configmap/{id}-end\n");
    eventually("the run to expire", || (objects_of(&format!("runyard/run={id}")) == left).then_some(()));
    target.sandbox.run(&["wait", &id]).expect(0);
    target.expect_nothing_left();
}

/// As the kernel does at an out-of-memory kill under cgroup v2.
#[test]
#[ignore = "needs Kubernetes"]
fn files_outlast_a_container_that_is_killed_whole() {
    let folder = "pod_patch={spec: {containers: [{name: main, workingDir: /var/tmp}]}}";
    let script = "echo saved >checkpoint; until test -e /runyard/code/checkpoint; do sleep 0.2; done; echo ready; exec sleep 1000";
    for flags in [&[][..], &["--in-place", "-o", folder]] {
        let target = by_default();
        let running = target.start(&[flags, &["sh", "-c", script]].concat());
        running.wait_for("ready", 1);
        let (id, agents) = (last_id(&target), processes_with("\0--pod\0"));
        let own = processes_with(&format!("RUNYARD_POD={}", pod(&id, 0)));
        for pid in own.into_iter().filter(|pid| agents.contains(pid)) {
            let _ = nix::sys::signal::kill(nix::unistd::Pid::from_raw(pid), Signal::SIGKILL);
        }
        running.finish().expect(125);
        assert_eq!(read(&folders(&target, &id).1, "checkpoint"), "saved\n");
        target.expect_nothing_left();
    }
}

#[test]
#[ignore = "needs Kubernetes"]
fn a_log_that_was_rotated_with_no_client_is_whole() {
    let target = by_default();
    let flood = "for n in range(1200): print(n, 'x' * 10000)";
    let script =
        format!(r#"{AWAIT}; python3 -c "$0"; until test -e go; do echo tick; sleep 0.5; done; rm go"#);
    let id = abandon(&target, &["sh", "-c", &script, flood], 1);
    let_go(&id, 0);
    wait_for_pod_log(&id, 0, "tick");
    let first_line = || kubectl(&["logs", &pod(&id, 0), "--limit-bytes=100"], "");
    eventually("a rotation", || {
        Some(first_line()).filter(|line| !line.is_empty() && !line.starts_with("1 "))
    });
    let_go(&id, 0);
    kubectl(&["wait", "--for=condition=complete", "--timeout=200s", &format!("job/{id}")], "");
    let logs = target.sandbox.run(&["logs", &id]).expect(0);
    let numbers = logs.stdout.lines().filter_map(|line| line.split_once(' ')?.0.parse::<u32>().ok());
    assert!(numbers.eq(0..1200) && logs.stderr.is_empty(), "{}", logs.stderr);
}

#[test]
#[ignore = "needs Kubernetes"]
fn tasks_in_one_pod_keep_their_journal_for_a_resume() {
    let target = by_default();
    let task = r#"echo ran $RUNYARD_ITEM; test $RUNYARD_ITEM = 1 -o -e failed || { touch failed; exit 1; }"#;
    let mut arguments = target.arguments(&["--range", "1-2", "sh", "-c", task]);
    arguments[0] = "map";
    target.sandbox.run(&arguments).expect(1);
    let second = target.sandbox.run(&["resume", "last"]).expect(0).stdout;
    assert!(second.contains("ran 2") && !second.contains("ran 1"), "{second}");
}

#[test]
#[ignore = "needs Kubernetes"]
fn on_a_claim_pods_share_a_working_folder_that_outlasts_them() {
    let target = target();
    let script = |version| {
        format!(
            "#!/bin/sh\ntouch here.$RANK; until test -e here.0 -a -e here.1; do sleep 0.2; done\n\
             test $RANK = 1 || {{ echo {version} $(ls) >>history; cat /runyard/code/history; }}\n"
        )
    };
    target.sandbox.write("step.sh", &script("old"));
    target.sandbox.write("history", "code\n");
    let dropped = target.sandbox.write("dropped", "");
    let id = target.start(&["-d", "-j", "2x1", "./step.sh"]).finish().id();
    target.sandbox.run(&["wait", &id]).expect(0);
    target.expect_nothing_left();
    let first = "code\nold dropped here.0 here.1 history step.sh\n";
    assert_eq!(copied(&target, &id, "history"), first);

    target.sandbox.write("step.sh", &script("new"));
    std::fs::remove_file(dropped).unwrap();
    target.sandbox.run(&["resume", &id, "--new-code"]).expect(0);
    assert_eq!(copied(&target, &id, "history"), format!("{first}new here.0 here.1 history step.sh\n"));

    target.sandbox.write("history", "edited\n");
    assert!(target.sandbox.run(&["resume", &id, "--new-code"]).expect(0).stdout.starts_with("[0] edited\n"));
    target.sandbox.run(&["cp", &format!("{id}:"), "../all"]).expect(0);
    assert!(target.sandbox.read("../all/working-folder/history.before-new-code.2").starts_with(first));
    assert!(!target.sandbox.dir.join("../all/working-folder/step.sh").exists());
    target.sandbox.run(&["rm", &id, "--output"]).expect(0);
}

#[test]
#[ignore = "needs Kubernetes"]
fn what_is_written_above_the_working_folder_is_kept_too() {
    for target in [target(), by_default()] {
        let script = "echo a >own; echo $RUNYARD_ATTEMPT >>../above; echo c >$RUNYARD_OUTPUT_DIR/own";
        target.start(&["sh", "-c", script]).finish().expect(0);
        target.sandbox.run(&["resume", "last"]).expect(0);
        let own = format!("{}/own", target.sandbox.status("last")["work_dir"].as_str().unwrap());
        assert_eq!(
            [&own, "../above", "own"].map(|path| copied(&target, "last", path)),
            ["a\n", "0\n1\n", "c\n"]
        );
        target.sandbox.run(&["cp", "last:../run.json", ".."]).expect(2);
    }
}

#[test]
#[ignore = "needs Kubernetes"]
fn any_name_above_the_working_folder_is_in_a_copy_of_the_whole_run() {
    for target in [target(), by_default()] {
        // The many others are there because the order in which a folder is read once decided which were kept.
        let usual =
            "results bin home input output started call.zip code.json unpack.lock agent.lock fetch.lock";
        let names = usual.split(' ').map(String::from).chain((0..30).map(|number| format!("run{number}")));
        let mut names = Vec::from_iter(names);
        let script =
            format!("set -e; for n in {}; do mkdir -p ../$n; echo $n >../$n/file; done", names.join(" "));
        target.start(&["sh", "-c", &script]).finish().expect(0);
        target.sandbox.run(&["cp", "last:", "../all"]).expect(0);
        let above = target.sandbox.dir.join("../all/parent-folder");
        names.iter().for_each(|name| assert_eq!(read(&above.join(name), "file"), format!("{name}\n")));
        let entries = std::fs::read_dir(above).unwrap();
        let mut found =
            Vec::from_iter(entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()));
        found.sort();
        names.sort();
        assert_eq!(found, names, "nothing of runyard's own");
    }
}

#[test]
#[ignore = "needs Kubernetes"]
fn what_is_written_in_an_images_root_folder_is_kept_whatever_is_mounted_beside_it() {
    let namespace = Namespace::new("root");
    let mut sandbox = Sandbox::new();
    sandbox.set("KUBECONFIG", &namespace.kubeconfig);
    let place = ["run", "-b", "kubernetes", "--image", IMAGE, "-o", &format!("namespace={}", namespace.name)];
    let folder = "pod_patch={spec: {containers: [{name: main, workingDir: /}]}}";
    let job =
        ["--in-place", "-o", "user=0", "-o", folder, "sh", "-c", "for n in $(seq 30); do echo $n >f$n; done"];
    sandbox.run(&[&place[..], &job].concat()).expect(0);
    let work = PathBuf::from(sandbox.status("last")["work_dir"].as_str().unwrap());
    (1..=30).for_each(|number| assert_eq!(read(&work, &format!("f{number}")), format!("{number}\n")));
}

#[test]
#[ignore = "needs Kubernetes"]
fn links_that_workers_make_to_the_runs_files_lead_somewhere_in_a_copy() {
    for (target, has_claim) in [(target(), true), (by_default(), false)] {
        target.sandbox.write(".gitignore", "data\n");
        for name in ["cfg", "conf/a", "usual", "unused", "data/ignored"] {
            target.sandbox.write(name, name);
        }
        let script = "set -e; out=$RUNYARD_OUTPUT_DIR; mkdir -p $out/sub; printf model >$out/model
            ln -sfn cfg near; ln -sfn $PWD/cfg $out/cfg; ln -sfn $PWD/conf $out/sub/conf; ln -sfn nowhere broken
            ln -sfn /runyard/code/usual $out/sub/usual; ln -sfn $out/model latest; ln -sfn $out/model $out/sub/best
            ln -sfn $out/model data/best";
        target.start(&["sh", "-c", script]).finish().expect(0);
        assert_eq!(
            ["near", "sub/usual", "latest"].map(|path| copied(&target, "last", path)),
            ["cfg", "usual", "model"]
        );
        let (all, sub) = (target.sandbox.dir.join("../all"), target.sandbox.dir.join("../sub"));
        target.sandbox.run(&["cp", "last:", "../all"]).expect(0);
        assert_eq!(
            ["cfg", "sub/conf/a", "sub/usual", "sub/best"].map(|name| read(&all, name)),
            ["cfg", "conf/a", "usual", "model"]
        );
        target.sandbox.run(&["cp", "last:sub", "../sub"]).expect(0);
        assert_eq!(["conf/a", "usual", "best"].map(|name| read(&sub, name)), ["conf/a", "usual", "model"]);
        let work = all.join("working-folder");
        assert_eq!(["near", "latest", "data/best"].map(|name| read(&work, name)), ["cfg", "model", "model"]);
        assert!(!work.join("unused").exists() && !all.join("parent-folder").exists());
        assert!(work.join("broken").is_symlink() && !work.join("data/ignored").is_symlink());
        if has_claim {
            assert!(!target.sandbox.run(&["cp", "last:broken", ".."]).expect(2).stderr.contains("`broken`"));
            // The file that stayed for a link is still code, and not a worker's.
            target.sandbox.write("cfg", "new");
            target.sandbox.run(&["resume", "last", "--new-code"]).expect(0);
            assert_eq!(copied(&target, "last", "near"), "new");
            target.sandbox.run(&["cp", "last:cfg.before-new-code.1", ".."]).expect(2);
        }
    }
}

#[test]
#[ignore = "needs Kubernetes"]
fn a_volume_below_the_code_is_still_there_on_a_claim() {
    let target = target();
    let volume = "volumes=[{mountPath: /runyard/code/data/ca, configMap: {name: kube-root-ca.crt}}]";
    target.sandbox.write("data/list", "");
    target.start(&["-o", volume, "ls", "data/list", "data/ca/ca.crt"]).finish().expect(0);
}

#[test]
#[ignore = "needs Kubernetes"]
fn what_is_written_in_the_images_own_folder_is_kept_too() {
    for target in [target(), by_default()] {
        let folder = "pod_patch={spec: {containers: [{name: main, workingDir: /var/tmp}]}}";
        target
            .start(&["--in-place", "-o", folder, "sh", "-c", "echo $RUNYARD_ATTEMPT >>history"])
            .finish()
            .expect(0);
        let id = last_id(&target);
        target.sandbox.run(&["resume", &id]).expect(0);
        let is_home = folders(&target, &id).1.exists();
        let history =
            if is_home { read(&folders(&target, &id).1, "history") } else { copied(&target, &id, "history") };
        assert_eq!(history, "0\n1\n");
    }
}

#[test]
#[ignore = "needs Kubernetes"]
fn a_sweep_in_the_foreground_brings_each_points_files_home() {
    let target = by_default();
    let script = "echo {x} >$RUNYARD_OUTPUT_DIR/model; echo {x} >result";
    let status = target.sweep(&["--json", "--max-parallel", "1", "--grid", "x=1,2", "sh", "-c", script]);
    let status: Value = status.finish().expect(0).json();
    for (point, value) in status["points"].as_array().unwrap().iter().zip(["1\n", "2\n"]) {
        let id = point["id"].as_str().unwrap();
        let (status, (output, work)) = (target.sandbox.status(id), folders(&target, id));
        assert_eq!((&status["output_dir"], &status["work_dir"]), (&json!(output), &json!(work)));
        assert_eq!([read(&output, "model"), copied(&target, id, "result")], [value; 2]);
    }
}
