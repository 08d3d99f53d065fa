//! What a worker is given.

use std::collections::HashSet;

use serde_json::json;

use crate::cgroup::Cgroup;
use crate::harness::Sandbox;

#[test]
fn arguments_and_modules_run_under_python() {
    let sandbox = Sandbox::new();
    sandbox.write("package/train.py", "import sys\nprint(sys.argv[1:], sys.stdout.write_through)");
    let expected = "['-j', '2', '--', '-d'] True\n";
    for program in [&["package/train.py"][..], &["-m", "package.train"], &["python3", "package/train.py"]] {
        assert_eq!(
            sandbox.run(&[&["run"], program, &["-j", "2", "--", "-d"]].concat()).expect(0).stdout,
            expected
        );
    }
}

#[test]
fn a_job_files_values_arrive_as_typed_and_flags_win() {
    let mut sandbox = Sandbox::new();
    sandbox.set("INHERITED", "yes");
    sandbox.write(
        "job.yaml",
        "command: echo $A $B $C $D $INHERITED\nprocs: 3\nenv: {A: no, B: 007, C: 1.10, D: file}",
    );
    assert_eq!(
        sandbox.run(&["run", "-f", "job.yaml", "-j", "1", "-e", "D=a=b"]).expect(0).stdout,
        "no 007 1.10 a=b yes\n"
    );
}

#[test]
fn placeholders_are_filled() {
    let sandbox = Sandbox::new();
    let script = r#"touch "$RUNYARD_HEARTBEAT" && echo "$@" "$OUT" "$RUNYARD_OUTPUT_DIR" $RUNYARD_RUN_ID"#;
    let shown = sandbox
        .run(&["run", "-e", "OUT={output_dir}/x", "sh", "-c", script, "sh", "{run_id}", "{{run_id}}"])
        .expect(0);
    let status = sandbox.status("last");
    let (id, output) = (status["id"].as_str().unwrap(), status["output_dir"].as_str().unwrap());
    assert_eq!(shown.stdout, format!("{id} {{run_id}} {output}/x {output} {id}\n"));
}

#[test]
fn each_role_is_a_process_group_of_its_own() {
    let sandbox = Sandbox::new();
    sandbox.write("show.sh", "#!/bin/sh\necho $RUNYARD_ROLE $RANK/$WORLD_SIZE port $MASTER_PORT");
    sandbox.write(
        "job.yaml",
        "roles:\n  learner: {command: [show.sh]}\n  actor: {command: [show.sh], nodes: 2}",
    );
    let finished = sandbox.run(&["run", "-f", "job.yaml"]).expect(0);
    let (ranks, ports): (Vec<&str>, Vec<&str>) =
        finished.sorted_lines().iter().map(|line| line.split_once(" port ").unwrap()).unzip();
    assert_eq!(ranks, ["[0] learner 0/1", "[1] actor 0/2", "[2] actor 1/2"]);
    assert!(ports[0] != ports[1] && ports[1] == ports[2]);
}

#[test]
fn local_nodes_get_disjoint_gpus() {
    let mut sandbox = Sandbox::new();
    sandbox.set("CUDA_VISIBLE_DEVICES", "3,GPU-aa,5,7");
    let show = ["sh", "-c", "echo $LOCAL_RANK $CUDA_VISIBLE_DEVICES"];
    for shape in ["2xgpu", "2xauto", "2x2"] {
        let finished = sandbox.run(&[&["run", "-j", shape], &show[..]].concat()).expect(0);
        assert_eq!(finished.sorted_lines(), ["[0] 0 3,GPU-aa", "[1] 1 3,GPU-aa", "[2] 0 5,7", "[3] 1 5,7"]);
    }
    let declared = sandbox
        .run(&[&["run", "-j", "2xgpu", "-e", "CUDA_VISIBLE_DEVICES=8,9"], &show[..]].concat())
        .expect(0);
    assert_eq!(declared.sorted_lines(), ["[0] 0 8", "[1] 0 9"]);
}

#[test]
fn workers_per_cpu_honour_affinity() {
    let mut sandbox = Sandbox::new();
    sandbox.set("CUDA_VISIBLE_DEVICES", "");
    let cpus = std::thread::available_parallelism().unwrap().get();
    assert_eq!(sandbox.run(&["run", "-j", "cpu", "echo"]).expect(0).stdout.lines().count(), cpus);
    let first_cpu = "$(taskset -cp $$ | sed 's/.*: //; s/[-,].*//')";
    for procs in ["cpu", "auto"] {
        let pinned = sandbox
            .shell(&format!(r#"taskset -c {first_cpu} "$RUNYARD" run -j {procs} printenv WORLD_SIZE"#));
        assert_eq!(pinned.finish().expect(0).stdout, "1\n");
    }
}

#[test]
#[ignore = "needs cgroup v1"]
fn workers_per_cpu_honour_a_cgroups_quota() {
    let group = Cgroup::new("cpu");
    std::fs::write(group.path().join("cpu.cfs_quota_us"), "100000").unwrap();
    let line = format!(
        r#"echo $$ > {}/cgroup.procs; exec "$RUNYARD" run -j cpu printenv WORLD_SIZE"#,
        group.path().display()
    );
    assert_eq!(Sandbox::new().shell(&line).finish().expect(0).stdout, "1\n");
}

#[test]
fn workers_start_with_default_signals_and_all_file_descriptors() {
    let sandbox = Sandbox::new();
    let show = r#"exec "$RUNYARD" run grep -E '^Sig(Ign|Blk)' /proc/self/status"#;
    let masks = |line: String| -> Vec<u64> {
        let shown = sandbox.shell(&line).finish().expect(0).stdout;
        // The two signals above 31 are libc's own.
        shown.lines().map(|line| u64::from_str_radix(&line[8..], 16).unwrap() & !(3 << 31)).collect()
    };
    assert_eq!(masks(format!("trap '' INT QUIT TERM USR1 PIPE; {show}")), [0, 0]);
    assert_eq!(masks(format!("trap '' HUP; {show}")), [0, 1]);

    let limits = sandbox
        .shell(r#"ulimit -Sn 256; "$RUNYARD" run bash -c 'ulimit -Sn; ulimit -Hn'"#)
        .finish()
        .expect(0)
        .stdout;
    assert_eq!(limits.lines().collect::<HashSet<_>>().len(), 1, "{limits}");
}

#[test]
fn runs_at_once_share_no_port_and_no_folder() {
    let sandbox = Sandbox::new();
    let script = r#"echo $MASTER_PORT $RUNYARD_OUTPUT_DIR; until [ -e go ]; do sleep 0.2; done"#;
    let runs: Vec<_> =
        (0..20).map(|_| sandbox.start(&["run", "--name", "same", "sh", "-c", script])).collect();
    let lines: Vec<String> = runs.iter().map(|run| run.wait_for("/output/", 1)).collect();
    let (ports, folders): (HashSet<&str>, HashSet<&str>) =
        lines.iter().map(|line| line.split_once(' ').unwrap()).unzip();
    assert_eq!((ports.len(), folders.len()), (20, 20));
    sandbox.write("go", "");
    runs.into_iter().for_each(|run| drop(run.finish().expect(0)));
    assert_eq!(sandbox.run(&["list", "--json"]).json()[19]["state"], json!("succeeded"));
}

#[test]
fn a_variable_that_runyard_decides_gets_a_warning() {
    let finished = Sandbox::new().run(&["run", "-e", "RANK=7", "printenv", "RANK"]);
    assert_eq!(finished.expect(0).says("runyard sets RANK").stdout, "0\n");
}
