//! The Slurm backend, on a real cluster.

use std::process::Command;
use std::sync::{Mutex, MutexGuard, PoisonError};

use serde_json::{Value, json};

use crate::conformance::{Target, suite};
use crate::harness::{ADA, BOB, Running, Sandbox, eventually, repository, require};
use crate::torch::{weights, with_torch};

pub fn slurm(program: &str, arguments: &[&str]) -> String {
    String::from_utf8(Command::new(program).args(arguments).output().unwrap().stdout).unwrap()
}

fn on_slurm(sandbox: Sandbox) -> Target {
    require("RUNYARD_TEST_SLURM");
    let leftovers =
        |status: &Value| slurm("squeue", &["--noheader", "--name", status["id"].as_str().unwrap()]);
    Target {
        sandbox,
        flags: vec!["-b".into(), "slurm".into()],
        separate_hosts: true,
        takes_snapshot: true,
        leftovers,
    }
}

pub fn target() -> Target {
    on_slurm(Sandbox::new().patient())
}

fn of_ordinary_user() -> Target {
    on_slurm(Sandbox::new().patient().on_login_host(ADA))
}

suite!(of_ordinary_user, ignore = "needs Slurm");

#[test]
#[ignore = "needs Slurm"]
fn a_second_user_cannot_reach_a_run_and_keeps_a_job_that_looks_like_it() {
    let (ada, bob) = (of_ordinary_user(), Sandbox::new().on_login_host(BOB));
    let id = ada.expect_privacy_from(&bob);
    let job = job_of(&ada, &id);
    assert_ne!(bob.shell(&format!("scancel {job}")).finish().code, Some(0));
    // runyard knows a job by the path of its script, which anyone can see and submit a job of.
    let script = slurm("squeue", &["--noheader", "--jobs", &job, "--format=%o"]);
    let script = bob.write(script.trim_end().rsplit('/').next().unwrap(), "#!/bin/sh\nexec sleep 1000\n");
    let mut sbatch = bob.program("sbatch");
    sbatch.args(["--parsable", "--time=10", "--output=/dev/null", "--job-name", &id]).arg(script);
    let bobs = Running::start(&mut sbatch).finish().id();
    let is_running = || slurm("squeue", &["--noheader", "--jobs", &bobs, "--format=%T"]) == "RUNNING\n";
    eventually("the second user's job", || is_running().then_some(()));

    assert_eq!((job_of(&ada, &id), &ada.sandbox.status(&id)["state"]), (job, &json!("running")));
    ada.sandbox.run(&["cancel", &id]).expect(0);
    ada.sandbox.run(&["rm", "--output", &id]).expect(0);
    assert!(is_running());
    bob.shell(&format!("scancel {bobs}")).finish().expect(0);
}

/// The nodes of the partitions `scavenge` and `urgent`, for one test at a time.
pub struct FragileNodes {
    _turn: MutexGuard<'static, ()>,
}

impl FragileNodes {
    pub fn take() -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        let nodes = Self { _turn: TURN.lock().unwrap_or_else(PoisonError::into_inner) };
        eventually("idle nodes", || {
            (slurm("sinfo", &["--noheader", "--partition=scavenge", "--format=%t"]) == "idle\n").then_some(())
        });
        nodes
    }

    /// Preempts what runs on these nodes in `scavenge`, with a job that ends at once.
    pub fn preempt(&self, nodes: &str) {
        let job = ["-p", "urgent", "-w", nodes, "--exclusive", "-D", "/", "-o", "/dev/null", "--wrap=true"];
        assert!(slurm("sbatch", &job).starts_with("Submitted"));
    }

    /// As when the controller gives up on a node. It comes back when this is dropped.
    pub fn fail(&self, node: &str) {
        slurm("scontrol", &["update", &format!("nodename={node}"), "state=down", "reason=test"]);
    }
}

impl Drop for FragileNodes {
    fn drop(&mut self) {
        slurm("scontrol", &["update", "nodename=node[4-6]", "state=resume"]);
    }
}

/// Puts a script in front of one of Slurm's commands, which it can call as `"$real"`.
pub fn wrap(target: &mut Target, program: &str, script: &str) {
    let real = slurm("which", &[program]);
    target.sandbox.write(
        &format!("wrappers/{program}"),
        &format!("#!/bin/sh\nreal={}\ncd \"${{0%/*}}\"\n{script}\n", real.trim()),
    );
    let path = format!("{}/wrappers:{}", target.sandbox.dir.display(), std::env::var("PATH").unwrap());
    target.sandbox.set("PATH", &path);
}

pub fn job_of(target: &Target, run: &str) -> String {
    target.sandbox.status(run)["backend_id"].as_str().unwrap().to_owned()
}

fn directives(sandbox: &Sandbox, arguments: &str) -> String {
    let shown = sandbox
        .shell(&format!(r#"PATH=/nowhere "$RUNYARD" run -b slurm --dry-run {arguments} true"#))
        .finish()
        .expect(0)
        .stdout;
    let flags = shown.lines().filter_map(|line| line.strip_prefix("#SBATCH "));
    flags.skip_while(|flag| !flag.starts_with("--nodes")).collect::<Vec<_>>().join(" ")
}

#[test]
fn a_dry_run_needs_no_cluster_and_sends_only_what_was_asked_for() {
    let sandbox = Sandbox::new();
    for (arguments, expected) in [
        ("", "--nodes=1 --ntasks-per-node=1 --requeue"),
        (
            "-j 2x8 --cpus 16 --gpus 8 --memory 2G --time 2h -o partition=a,b -o exclude='n[1,2]' -o constraint='x&y'",
            "--nodes=2 --ntasks-per-node=1 --partition=a,b --constraint=\"x&y\" --exclude=n[1,2] --time=122 --time-min=120 \
             --cpus-per-task=16 --gres=gpu:8 --mem=2048M --requeue",
        ),
        (
            "-j 2:4x1 --spares 1 --time 72h --allocation-time 24h",
            "--nodes=3-5 --time=1440 --requeue --no-kill",
        ),
        (
            "--cpus 4 --gpus 1 --memory 2G -o gpu_flag=gpus-per-node -o gpu_type=a100 -o memory_flag=mem-per-cpu",
            "--nodes=1 --ntasks-per-node=1 --cpus-per-task=4 --gpus-per-node=a100:1 --mem-per-cpu=512M --requeue",
        ),
        (
            "--gpus 1 --memory 2G --time 1h -o flags='--mem-per-gpu 1G -t5 --exclusive --gres=disk:1'",
            "--nodes=1 --ntasks-per-node=1 --gres=gpu:1,disk:1 --requeue --mem-per-gpu=1G --time=5 --exclusive",
        ),
    ] {
        assert_eq!(directives(&sandbox, arguments), expected);
    }
    for (option, advice) in [
        ("partitoin=a", "did you mean `partition`?"),
        ("flags=-N 3", "use -j"),
        ("qos=a\n#SBATCH -H", "line break"),
    ] {
        sandbox.run(&["run", "-b", "slurm", "--dry-run", "-o", option, "true"]).expect(2).says(advice);
    }
    let odd = sandbox.run(&["run", "-b", "slurm", "--dry-run", "echo", "a\r\nb"]).expect(0).stdout;
    assert!(odd.ends_with("#   default: 1x1 of echo 'a\\r\\nb'\n"), "{odd}");
    let pyxis = [
        "run",
        "-b",
        "slurm",
        "--dry-run",
        "-o",
        "container=pyxis",
        "--image",
        "example.org/team/train:1",
        "true",
    ];
    assert!(sandbox.run(&pyxis).expect(0).stdout.contains("--container-image=example.org#team/train:1"));
}

#[test]
#[ignore = "needs Slurm"]
fn options_reach_slurm_and_a_pending_job_shows_its_reason() {
    let mut target = target();
    // Variables of an enclosing job or a profile would override the script.
    for (name, value) in [
        ("SBATCH_PARTITION", "batch"),
        ("SBATCH_TIMELIMIT", "1"),
        ("SLURM_NTASKS", "9"),
        ("SQUEUE_PARTITION", "batch"),
    ] {
        target.sandbox.set(name, value);
    }
    let comment = r#"it's "a" \ $(b) #c"#;
    let flags = format!("flags=--hold --comment={}", shlex::try_quote(comment).unwrap());
    let arguments = [
        "-d",
        "--cpus",
        "3",
        "--memory",
        "1G",
        "-o",
        "partition=debug",
        "-o",
        "time=20m",
        "-o",
        &flags,
        "true",
    ];
    let id = target.start(&arguments).finish().id();
    let job = slurm("scontrol", &["show", "job", &job_of(&target, &id)]);
    for field in [
        "Partition=debug",
        "TimeLimit=00:20:00",
        "CPUs/Task=3",
        "MinMemoryNode=1G",
        &format!("Comment={comment}"),
    ] {
        assert!(job.contains(field), "{field} is not in {job}");
    }
    let status = target.sandbox.status(&id);
    assert_eq!(
        (&status["state"], &status["reason"]),
        (&json!("pending"), &json!("JobHeldUser (it is held)"))
    );
    target.sandbox.run(&["cancel", &id]).expect(0).says("was cancelled before it began");
    target.expect_nothing_left();
}

#[test]
#[ignore = "needs Slurm"]
fn the_account_and_qos_are_charged_and_checked() {
    let target = target();
    target.start(&["-o", "account=speech", "-o", "qos=high", "true"]).finish().expect(0);
    let job = job_of(&target, "last");
    let charged = eventually("the accounts to have it", || {
        Some(slurm("sacct", &["-nPX", "-j", &job, "-o", "State,Account,QOS"]))
            .filter(|line| line.starts_with("COMPLETED") && !line.contains("Unknown"))
    });
    assert_eq!(charged, "COMPLETED|speech|high\n");
    target.start(&["-o", "account=vision", "true"]).finish().expect(125).says("Invalid account");
    // Only that account may use it.
    target.start(&["-o", "qos=high", "true"]).finish().expect(125).says("Invalid qos");
}

#[track_caller]
fn expect_cause(target: &Target, kind: &str, text: &str) {
    let cause = &target.sandbox.status("last")["cause"];
    assert!(cause["kind"] == kind && cause["message"].as_str().unwrap().contains(text), "{cause}");
}

#[test]
#[ignore = "needs Slurm"]
fn running_out_of_memory_is_the_cause_whether_a_worker_or_its_agent_is_killed() {
    require("RUNYARD_TEST_SLURM_MEMORY");
    let target = target();
    let _nodes = FragileNodes::take();
    let run = |first: &str| {
        let script = format!("{first} exec python3 -c \"b'x' * 2**30\"");
        target.start(&["-o", "partition=scavenge", "--memory", "200M", "sh", "-c", &script]).finish()
    };
    run("").expect(137);
    expect_cause(&target, "oom", "memory");
    assert_eq!(target.sandbox.status("last")["cause"]["rank"], 0);
    run("echo 1000 >/proc/$PPID/oom_score_adj;");
    expect_cause(&target, "oom", "Slurm ended the job because it ran out of memory");
}

#[test]
#[ignore = "needs Slurm"]
fn on_a_mount_that_shows_writes_late_an_end_is_awaited_for_a_bounded_time() {
    let mut target = target();
    let mut state = |mount: &str, ended: &str| {
        let id = target.start(&["-d", "-o", "flags=--hold", "true"]).finish().id();
        slurm("scancel", &[&job_of(&target, &id)]);
        // The job's end time is moved, so that no test waits for the minute or races it.
        let moved = format!(
            r#""$real" "$@" | awk -F'|' -v OFS='|' -v at=$(date +%s -d '{ended}') '{{ $5 = at; print }}'"#
        );
        wrap(&mut target, "squeue", &moved);
        let status = format!(
            r#"mkdir -p view; {mount} "$RUNYARD_HOME" view && RUNYARD_HOME=$PWD/view "$RUNYARD" status {id} --json; umount view"#
        );
        let mut command = target.sandbox.program("unshare");
        Running::start(command.args(["--mount", "sh", "-c", &status])).finish().expect(0).json()["state"]
            .clone()
    };
    assert_eq!(state("bindfs", "1 hour"), "pending");
    assert_eq!(state("bindfs", "61 seconds ago"), "cancelled");
    assert_eq!(state("mount --bind", "1 hour"), "cancelled");
}

#[test]
#[ignore = "needs Slurm"]
fn a_time_equal_to_the_partitions_limit_starts() {
    let target = target();
    target
        .start(&["--time", "30m", "-o", "partition=debug", "--cpus", "16", "true"])
        .finish()
        .expect(0)
        .says("of the 16 CPUs that were asked for");
}

#[test]
#[ignore = "needs Slurm"]
fn a_refusal_is_in_slurms_own_words_and_leaves_nothing() {
    let target = target();
    target
        .start(&["-o", "partition=nowhere", "true"])
        .finish()
        .expect(125)
        .says("invalid partition specified: nowhere");
    assert!(target.sandbox.has_no_runs());
    assert_eq!(std::fs::read_dir(target.sandbox.home.join("binaries")).unwrap().count(), 0);
}

#[test]
#[ignore = "needs Slurm"]
fn roles_with_different_resources_are_a_heterogeneous_job() {
    let target = target();
    let show = "'echo $RUNYARD_ROLE $RANK/$WORLD_SIZE $SLURM_HET_SIZE gpus $(echo $CUDA_VISIBLE_DEVICES | tr , \" \" | wc -w)'";
    let job = format!(
        "roles:\n  learner: {{command: {show}, procs: gpu, resources: {{gpus: 2, memory: 1G, cpus: 3}}}}\n  actor: {{command: {show}, nodes: 2}}"
    );
    target.sandbox.write("job.yaml", &job);
    assert_eq!(
        target.start(&["-f", "job.yaml"]).finish().expect(0).sorted_lines(),
        [
            "[0] learner 0/2 2 gpus 2",
            "[1] learner 1/2 2 gpus 2",
            "[2] actor 0/2 2 gpus 0",
            "[3] actor 1/2 2 gpus 0"
        ]
    );
    target.expect_nothing_left();

    // The first part now has the cluster's DefMemPerCPU, which the second's step must not inherit.
    let job =
        "roles: {plain: {command: [echo, a]}, sized: {command: [echo, b], resources: {memory: 3G, cpus: 4}}}";
    target.sandbox.write("job.yaml", job);
    assert_eq!(target.start(&["-f", "job.yaml"]).finish().expect(0).sorted_lines(), ["[0] a", "[1] b"]);
}

#[test]
#[ignore = "needs Slurm"]
fn inside_an_allocation_it_is_used_unless_a_new_job_is_asked_for() {
    let target = target();
    target.sandbox.write(
        "inside.sh",
        r#"#!/bin/sh
"$RUNYARD" run -b slurm -j 2x1 sh -c '[ $SLURM_JOB_ID = $0 ] && echo inside on $(hostname) && srun --overlap -N1 -n1 true' $SLURM_JOB_ID
"$RUNYARD" run -b slurm -j 3x1 true; echo too many: $?
id=$("$RUNYARD" run -b slurm -d sleep 1000); "$RUNYARD" cancel $id; "$RUNYARD" wait $id; echo cancelled: $?
"$RUNYARD" run -b slurm -j 3x1 -o new_job=true sh -c '[ $SLURM_JOB_ID != $0 ]' $SLURM_JOB_ID; echo new job: $?
"#,
    );
    let finished = target
        .sandbox
        .shell("sbatch --wait --nodes=2 --nodelist=node1,node2 --output=out inside.sh; cat out")
        .finish()
        .expect(0);
    for line in ["[0] inside on node1", "[1] inside on node2", "too many: 2", "cancelled: 130", "new job: 0"]
    {
        assert!(finished.stdout.lines().any(|shown| shown == line), "{line} is not in {}", finished.stdout);
    }
    assert!(!finished.stdout.contains("failed"), "{}", finished.stdout);
}

#[test]
#[ignore = "needs Slurm"]
fn scancel_cancels_the_run() {
    let target = target();
    let running = target.start(&["-j", "2x1", "--restarts", "5", "sh", "-c", "echo ready; sleep 1000"]);
    running.wait_for("ready", 2);
    slurm("scancel", &[&job_of(&target, "last")]);
    running.finish().expect(130);
    target.expect_nothing_left();
}

#[test]
#[ignore = "needs Slurm"]
fn a_submission_that_timed_out_is_not_repeated_and_a_busy_controller_is_retried() {
    for (first_try, submissions) in [(r#""$real" "$@" >/dev/null;"#, "1\n"), ("", "1\n1\n")] {
        let mut target = target();
        let timeout = "echo 'sbatch: error: Batch job submission failed: Socket timed out on send/recv operation' >&2; exit 1";
        wrap(
            &mut target,
            "sbatch",
            &format!(
                "echo 1 >> calls; [ -e tried ] && exec \"$real\" \"$@\"; touch tried; {first_try} {timeout}"
            ),
        );
        assert_eq!(target.start(&["echo", "once"]).finish().expect(0).says("Slurm is busy").stdout, "once\n");
        assert_eq!(target.sandbox.read("wrappers/calls"), submissions);
        let id = target.sandbox.status("last")["id"].as_str().unwrap().to_owned();
        assert_eq!(slurm("squeue", &["--noheader", "--states=all", "--name", &id]).lines().count(), 1);
    }
}

#[test]
#[ignore = "needs Slurm"]
fn list_and_top_ask_once_and_an_ended_run_needs_no_slurm() {
    let mut target = target();
    let ended = target.start(&["-d", "false"]).finish().id();
    target.sandbox.run(&["wait", &ended]).expect(1);
    for _ in 0..3 {
        target.start(&["-d", "-o", "flags=--hold", "true"]).finish().id();
    }
    for program in ["squeue", "sacct", "scontrol"] {
        wrap(&mut target, program, r#"echo "${0##*/}" >> calls; exec "$real" "$@""#);
    }
    assert_eq!(target.sandbox.status(&ended)["exit_code"], 1);
    assert_eq!(target.sandbox.run(&["list"]).expect(0).stdout.matches("JobHeldUser").count(), 3);
    assert_eq!(target.sandbox.read("wrappers/calls"), "squeue\n");
    target.sandbox.run(&["top"]).expect(0);
    assert_eq!(target.sandbox.read("wrappers/calls"), "squeue\nsqueue\n");
}

#[test]
#[ignore = "needs Slurm"]
fn a_job_that_slurm_has_forgotten_is_looked_up_in_the_accounts_or_is_lost() {
    for has_accounts in [true, false] {
        let mut target = target();
        let id = target.start(&["-d", "-o", "flags=--hold", "true"]).finish().id();
        let job = job_of(&target, &id);
        slurm("scancel", &[&job]);
        wrap(&mut target, "squeue", "");
        if has_accounts {
            eventually("the accounts to have it", || {
                slurm("sacct", &["-j", &job]).contains("CANCELLED").then_some(())
            });
        } else {
            wrap(&mut target, "sacct", "echo 'Slurm accounting storage is disabled' >&2; exit 1");
        }
        assert_eq!(target.sandbox.status(&id)["state"], if has_accounts { "cancelled" } else { "lost" });
    }
}

#[test]
#[ignore = "needs Slurm"]
fn a_run_whose_leader_still_writes_outlives_an_answer_that_lacks_its_job() {
    let mut target = target();
    let id = target.start(&["-d", "sh", "-c", "echo ready; exec sleep 1000"]).finish().id();
    target.sandbox.wait_for_log(&id, "ready", 1);
    wrap(&mut target, "squeue", r#"[ -e asked ] && exec "$real" "$@"; touch asked"#);
    assert_eq!(target.sandbox.status(&id)["state"], "running");
    assert_eq!(target.sandbox.read("wrappers/asked"), "");
}

#[test]
#[ignore = "needs Slurm"]
fn a_folder_that_a_node_does_not_share_is_named() {
    let mut target = target();
    let hidden = target.sandbox.dir.join("hidden");
    std::fs::create_dir(&hidden).unwrap();
    target.sandbox.home = hidden.join("home");
    let on_node3 = |words: &[&str]| {
        let mut command = target.sandbox.program(&repository().join("testbed/slurm.sh").to_string_lossy());
        Running::start(command.args(["exec", "node3"]).args(words).arg(&hidden)).finish().expect(0);
    };
    on_node3(&["mount", "-t", "tmpfs", "tmpfs"]);
    // With the batch script on that node, and on another.
    let runs = [("1x1", "flags=-w node3"), ("2x1", "flags=-w node2,node3")]
        .map(|(shape, nodes)| target.start(&["-j", shape, "-o", nodes, "true"]));
    let runs = runs.map(Running::finish);
    on_node3(&["umount"]);
    for run in runs {
        run.expect(125).says("set RUNYARD_HOME to a folder that all nodes share");
    }
}

#[test]
#[ignore = "needs Slurm"]
fn a_binary_for_another_architecture_is_named() {
    let target = target();
    let mut header = std::fs::read(slurm("which", &["catatonit"]).trim()).unwrap();
    // The ELF header's e_machine, changed to RISC-V.
    header[18..20].copy_from_slice(&243u16.to_le_bytes());
    std::fs::write(target.sandbox.dir.join("foreign"), header).unwrap();
    target
        .start(&["-o", "agent=foreign", "true"])
        .finish()
        .expect(125)
        .says("is built for riscv64")
        .says("-o agent=PATH");
}

#[test]
#[ignore = "needs Apptainer and Slurm"]
fn an_image_runs_through_apptainer_with_only_what_the_job_declares() {
    let (mut target, image) = (target(), require("RUNYARD_TEST_APPTAINER_IMAGE"));
    target.sandbox.set("INHERITED", "leaked");
    target.sandbox.set("TOKEN", "a $(b) c");
    target.sandbox.write("data,set/file", "mounted");
    let script = r#"echo $RANK $APPTAINER_NAME "$TOKEN" $DECLARED $INHERITED $(cat /data/file) | tee "$RUNYARD_OUTPUT_DIR/$RANK""#;
    let arguments = [
        "-j",
        "2x1",
        "--image",
        &image,
        "--mount",
        "data,set:/data:ro",
        "--secret",
        "TOKEN",
        "-e",
        "DECLARED=yes",
        "sh",
        "-c",
        script,
    ];
    let finished = target.start(&arguments).finish().expect(0);
    assert_eq!(
        finished.sorted_lines(),
        ["[0] 0 base.sif a $(b) c yes mounted", "[1] 1 base.sif a $(b) c yes mounted"]
    );
    let finished = target.start(&["--image", "missing.sif", "true"]).finish().expect(125);
    finished.says("cause: the container did not start: ").says("missing.sif");
}

#[test]
#[ignore = "needs PyTorch and Slurm"]
fn ddp_trains_across_two_hosts() {
    let target = on_slurm(with_torch());
    let arguments = ["-j", "2x1", "ddp.py", "--steps", "100", "--checkpoint-dir", "{output_dir}"];
    let on_slurm = target.start(&arguments).finish().expect(0);
    let on_this_machine = target.sandbox.run(&[&["run"], &arguments[..]].concat()).expect(0);
    assert_eq!(weights(&on_slurm), weights(&on_this_machine));
}

#[test]
fn only_a_gres_that_is_named_gpu_replaces_the_request_for_gpus() {
    let sandbox = Sandbox::new();
    for (theirs, asked) in [("gpumem:20g", "gpu:4,gpumem:20g"), ("tmp:1G,gpu:2", "tmp:1G,gpu:2")] {
        let flags = format!("flags=--gres={theirs}");
        let script = sandbox.run(&["run", "-b", "slurm", "--dry-run", "--gpus", "4", "-o", &flags, "true"]);
        assert!(script.expect(0).stdout.contains(&format!("--gres={asked}\n")), "{theirs}");
    }
}

#[test]
fn a_minimum_time_joins_the_limit_and_a_list_of_clusters_is_refused() {
    let mut sandbox = Sandbox::new();
    let words =
        ["run", "-b", "slurm", "--dry-run", "--allocation-time=4h", "-o", "flags=--time-min=60", "true"];
    sandbox.run(&words).expect(0).prints("--time=240\n").prints("--time-min=60\n");
    sandbox.set("SLURM_CLUSTERS", "a,b");
    sandbox.run(&words).expect(2).says("a run goes to one cluster");
}

#[test]
fn pyxis_is_given_what_enroot_needs_and_secrets_win_over_the_image() {
    let mut sandbox = Sandbox::new();
    sandbox.set("ENROOT_CACHE_PATH", "/cache");
    sandbox.set("TOKEN", "t");
    let line = "run -b slurm --dry-run -o container=pyxis -o entrypoint=false --image docker.io/library/python --gpus 1 \
                --secret TOKEN -e MELLANOX_VISIBLE_DEVICES=$(all) true";
    let script = sandbox.run(&Vec::from_iter(line.split(' '))).expect(0).stdout;
    let start = script.lines().find(|line| line.contains("srun ")).unwrap().trim_end_matches('&');
    let srun = r#"srun() { env; printf '%s\n' "$@"; }"#;
    let given = sandbox.shell(&format!("{srun}; {start}")).finish().expect(0).stdout;
    for wanted in [
        "NVIDIA_DRIVER_CAPABILITIES=all\nNVIDIA_VISIBLE_DEVICES=all\nMELLANOX_VISIBLE_DEVICES=$(all)",
        "--container-image=registry-1.docker.io#library/python\n--no-container-entrypoint",
        "--container-env=CUDA_VISIBLE_DEVICES,ROCR_VISIBLE_DEVICES,SLURM_NODEID,TOKEN",
    ] {
        assert!(wanted.lines().all(|wanted| given.lines().any(|line| line == wanted)), "{wanted} in {given}");
    }
    let exported = given.lines().rfind(|line| line.starts_with("--export=")).unwrap();
    assert!(
        ["ENROOT_CACHE_PATH", "MELLANOX_", "NVIDIA_VISIBLE", "TOKEN"].iter().all(|it| exported.contains(it))
    );
}

#[test]
#[ignore = "needs Slurm and PyTorch"]
fn a_training_that_was_given_gpus_does_not_fall_back_to_the_cpu() {
    let mut target = target();
    let script = "import torch; torch.optim.SGD([torch.ones(1, requires_grad=True)], 0.1).step()";
    let python = std::env::var("RUNYARD_TEST_TORCH_PYTHON").unwrap();
    target.start(&["--gpus=1", &python, "-c", script]).finish().expect(1).says("would train on the CPU");
    target.sandbox.set("RANK", "7");
    let show = "echo $NCCL_SOCKET_IFNAME $GLOO_SOCKET_IFNAME rank $RANK.";
    let finished = target.start(&["--runtime=jax", "-o", "interface=lo", "sh", "-c", show]).finish();
    finished.expect(0).prints("=lo lo rank .");
    let hidden = ["--gpus=2", "-e", "CUDA_VISIBLE_DEVICES=0", "true"];
    target.start(&hidden).finish().expect(0).says("only 1 of the 2 GPUs");
}

#[test]
#[ignore = "needs Slurm"]
fn a_job_in_a_held_state_says_so() {
    let mut target = target();
    wrap(&mut target, "squeue", r#""$real" "$@" | sed s/PENDING/SPECIAL_EXIT/"#);
    let id = target.start(&["-d", "-o", "flags=--hold", "true"]).finish().id();
    assert!(target.sandbox.status(&id)["reason"].to_string().contains("scontrol release"));
    target.sandbox.run(&["cancel", &id]).expect(0);
    target.expect_nothing_left();
}
