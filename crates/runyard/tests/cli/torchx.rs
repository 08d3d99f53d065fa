//! `runyard torchx` with no TorchX installed. `differential` compares it with the real one.

use serde_json::{Value, json};

use crate::conformance::Target;
use crate::harness::{Finished, Sandbox};

fn torchx(sandbox: &Sandbox, line: &str) -> Finished {
    let words = shlex::split(line).unwrap();
    sandbox.run(&Vec::from_iter(["torchx"].into_iter().chain(words.iter().map(String::as_str))))
}

/// As `runyard.torchx` hands an AppDef over.
fn run_app(sandbox: &Sandbox, flags: &str, roles: Value) -> Finished {
    sandbox.write("app.json", &json!({"app": {"name": "demo", "roles": roles}, "settings": {}}).to_string());
    torchx(sandbox, &format!("run {flags} --app app.json"))
}

#[test]
fn a_handle_leads_to_status_logs_and_roles() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "train.py",
        "import os, sys\nrank = os.environ['RANK']\nprint('out', rank)\nprint('err', rank, file=sys.stderr)",
    );
    let finished = torchx(&sandbox, "run -s local_cwd -cfg log_dir=logs dist.ddp -j 2x2 --script train.py")
        .says("train/1 [0]:out 2\n");
    let handle = finished.id();
    let id = handle.strip_prefix("local_cwd://torchx/").unwrap();
    assert_eq!(sandbox.read(&format!("logs/torchx/{id}/train/1/combined.log")).lines().count(), 4);

    let ask = |line: String| torchx(&sandbox, &line).expect(0);
    assert!(
        ask(format!("status {handle}"))
            .stdout
            .contains("State: SUCCEEDED\n    Num Restarts: 0\n    Roles:\n *train[0]:SUCCEEDED\n  train[1]")
    );
    assert_eq!(ask(format!("log {handle}")).stdout.lines().count(), 8);
    assert_eq!(
        ask(format!("log -t --streams stderr {handle}/train/1")).sorted_lines(),
        ["train/1 [0]:err 2", "train/1 [1]:err 3"]
    );
    assert_eq!(
        ask(format!("log --regex 't [03]$' {handle}/train")).sorted_lines(),
        ["train/0 [0]:out 0", "train/1 [1]:out 3"]
    );
    assert_eq!(ask(format!("describe {handle}")).json()["roles"][0]["num_replicas"], 2);
    assert!(ask("list -s local_cwd".into()).stdout.ends_with(&format!("{handle}  SUCCEEDED\n")));
    assert!(!ask("list -s slurm".into()).stdout.contains(id));
    torchx(&sandbox, &format!("log {handle}/trian")).expect(2).says("did you mean `train`?");
    torchx(&sandbox, &format!("log {handle}/train/2")).expect(2).says("they go from 0 to 1");
}

#[test]
fn a_detached_run_is_cancelled_and_a_failed_one_has_its_cause() {
    let sandbox = Sandbox::new();
    let handle = torchx(&sandbox, "run -s local_cwd -d utils.sh sleep 1000").id();
    torchx(&sandbox, &format!("cancel {handle}")).expect(0);
    assert!(torchx(&sandbox, &format!("status {handle}")).stdout.contains("State: CANCELLED"));
    torchx(&sandbox, "run -s local_cwd utils.sh --max_retries 1 -- ls nothing")
        .expect(2)
        .says("restart 1 of 1");
    assert!(
        torchx(&sandbox, "status last")
            .stdout
            .contains("cause: rank 0 (sh) on node0 exited with status 2: ls:")
    );
}

#[test]
fn the_config_file_gives_defaults_however_it_is_saved() {
    let config = "# mine\n[cli:run]\nscheduler = local_cwd\ncomponent: utils.sh\n\n[local_cwd]\nlog_dir = None\nprepend_cwd = yes\n\n\
        [component:utils.sh]\nenv = A=5%%;6,\n  B=# 2\nargs = printenv A B TORCHX_TRACKERS TORCHX_TRACKER_MINE_CONFIG\n\
        [torchx:tracker]\nmine =\n[tracker:mine]\nconfig = /t\n";
    for saved in [
        config.to_owned(),
        format!("\u{feff}{}", config.replace('\n', "\r\n")),
        config.replace("[cli:run]\ns", "[CLI:Run]\nS").replace("env =", "ENV ="),
    ] {
        let mut sandbox = Sandbox::new();
        sandbox.set("HOME", "/nonexistent");
        sandbox.write(".torchxconfig", &saved);
        torchx(&sandbox, "run").expect(0).says("sh/0 5%;6\nsh/0 # 2\nsh/0 mine\nsh/0 /t\n");
        torchx(&sandbox, "run -- --env A=7 printenv A").expect(0).says("sh/0 7\n");
    }
    let sandbox = Sandbox::new();
    for (config, said) in [
        ("scheduler = slurm", "`scheduler` is in no section"),
        ("[cli:run]\nschedular = slurm", "did you mean `scheduler`?"),
        ("[component:utils.echo]\nmsg", "`msg` in [component:utils.echo] has no value"),
        ("[component:utils.echo]\nmsgs = a", "did you mean `msg`?"),
        ("[local_cwd]\nprepend_cwd = maybe", "write True or False"),
    ] {
        sandbox.write(".torchxconfig", config);
        torchx(&sandbox, "run -s local_cwd utils.echo").expect(2).says(said);
    }
}

#[test]
fn roles_get_their_macros_and_a_replica_restarts_alone() {
    let sandbox = Sandbox::new();
    let flaky =
        "[ $1$RUNYARD_ATTEMPT != 10 ] && echo try $RUNYARD_ATTEMPT as $1 $WHO at $(printenv $2) in $3";
    let roles = json!([
        {"name": "server", "entrypoint": "echo", "args": ["$$HOME", "${app_id}", "{run_id}", "$unknown"], "num_replicas": 1},
        {"name": "w", "entrypoint": "sh", "args": ["-c", flaky, "sh", "${replica_id}", "${rank0_env}", "${img_root}"],
         "env": {"WHO": "it's-${replica_id}"}, "num_replicas": 2, "max_retries": 1, "retry_policy": "REPLICA", "metadata": {"a": 1}},
    ]);
    let finished =
        run_app(&sandbox, "-s local_cwd", roles).expect(0).says("`metadata` of the role w has no effect");
    let (id, here) = (sandbox.status("last")["id"].take(), sandbox.dir.display());
    finished
        .says(&format!("server/0 $HOME {} {{run_id}} $unknown\n", id.as_str().unwrap()))
        .says(&format!("w/0 try 0 as 0 it's-0 at localhost in {here}\n"))
        .says(&format!("w/1 try 1 as 1 it's-1 at localhost in {here}\n"));
}

#[test]
fn each_schedulers_options_and_resources_reach_its_request() {
    let mut sandbox = Sandbox::new();
    sandbox.set("HF_TOKEN", "hf_4711");
    let mounts = "--mounts type=bind,src=/data,dst=/in,readonly";
    for (line, expected) in [
        (
            "-s slurm -cfg 'partition=a,b,time=1-2,mail-type=END,comment=x y,qos=high' utils.sh -h gpu.medium true".to_owned(),
            &["--partition=a,b\n", "--time=1-2\n", "--mail-type=END\n", "x y", "--qos=high\n", "--cpus-per-task=16\n", "gpu:2\n", "--mem=65536M\n"][..],
        ),
        (
            format!("-s kubernetes -cfg queue=ml,priority_class=top utils.sh -h aws_p4d.24xlarge {mounts},type=volume,src=c,dst=/c true"),
            &["kind: PodGroup", "queue: ml", "priorityClassName: top", "instance-type: p4d.24xlarge", "vpc.amazonaws.com/efa: 4", "claimName: c", "path: /data", "cpu: 95900m"],
        ),
        (
            format!("-cfg 'env=A:1;B:x:y,copy_env=HF_*' utils.sh --image mine {mounts},type=device,src=/dev/fuse true"),
            &["image: mine", "B: x:y", "- HF_TOKEN", "/data:/in:ro", "/dev/fuse"],
        ),
    ] {
        let shown = torchx(&sandbox, &format!("run --dryrun {line}")).expect(0).stdout;
        expected.iter().for_each(|text| assert!(shown.contains(text), "{text:?} is not in:\n{shown}"));
        assert!(!shown.contains("hf_4711"));
    }
}

#[test]
fn what_cannot_be_honoured_is_refused_by_name_before_anything_starts() {
    let sandbox = Sandbox::new();
    for (line, said) in [
        ("run -s ray utils.echo", "no backend for TorchX's ray"),
        ("run -s slrum utils.echo", "did you mean `slurm`?"),
        ("run -s slurm -cfg partiton=a utils.echo", "did you mean `partition`?"),
        ("run -s slurm -cfg job_dir=. utils.echo", "exists"),
        ("run -s slurm -cfg time=1 -o flags=--exclusive utils.echo", "give them as `-cfg flags=...`"),
        ("run -cfg privileged=True utils.echo", "no privileged container"),
        ("run --workspace s3://a utils.echo", "is not a folder"),
        (
            "run utils.sh --mounts type=volume,src=a,dst=/a true",
            "the volume a cannot be mounted at /a on local_docker",
        ),
        ("run utils.sh --mounts src=a true", "does not start with its type"),
        ("run utils.sh -h gpu.smal true", "gpu.small"),
        ("run utils.ech0", "utils.ech0"),
        ("run utils.echo --num_replicas 0", "its replicas cannot be counted"),
        ("run utils.touch", "utils.touch needs --file"),
        ("run dist.ddp --script a.py -m a", "exactly one of --script, --m"),
        ("run dist.ddp --script a.py -j 2y2", "-j cannot be `2y2`"),
        ("run dist.ddp --script a.py --lr 1", "put `--` before it"),
        ("run dist.spmd --script a.py -j 2 -h cpu.small", "write -j 2xPROCS"),
        ("run", "there is no component to run"),
        ("configure -a", "`configure` is not supported"),
        ("tracker list jobs", "`tracker` is not supported"),
    ] {
        torchx(&sandbox, line).expect(2).says(said);
    }
    sandbox.write("Dockerfile.torchx", "");
    torchx(&sandbox, "run utils.echo").expect(2).says("runyard builds no image");
    assert!(sandbox.has_no_runs());
}

/// Two roles on hosts of their own, of which the second finds the first.
fn the_workspace_travels(target: Target, flags: &str) -> Sandbox {
    let sandbox = target.sandbox;
    for file in ["code/kept.txt", "code/data/big.bin", "code/deep/er/model.pt", "code/deep/data/kept.txt"] {
        sandbox.write(file, "");
    }
    sandbox.write("code/.torchxignore", "data\r\n*.pt\r\n.torchx*\r\n");
    let role = |name, line| json!({"name": name, "image": "localhost/runyard-base:test", "entrypoint": "sh", "args": ["-c", line], "num_replicas": 1});
    let roles = json!([
        role("first", "echo at $(hostname -I)."),
        role("second", "echo sees $TORCHX_RANK0_HOST; echo $(find . -type f | sort)")
    ]);
    let finished = run_app(&sandbox, &format!("{flags} --workspace code --log"), roles)
        .expect(0)
        .says("second/0 ./deep/data/kept.txt ./kept.txt\n");
    let after = |start| finished.stderr.lines().find_map(|line| line.strip_prefix(start)).unwrap();
    assert!(
        after("first/0 at ").trim_end_matches('.').split(' ').any(|own| own == after("second/0 sees ")),
        "{}",
        finished.stderr
    );
    sandbox
}

#[test]
#[ignore = "needs Docker"]
fn on_docker_the_workspace_travels() {
    the_workspace_travels(crate::docker::target(), "-s local_docker");
}

#[test]
#[ignore = "needs Kubernetes"]
fn on_kubernetes_the_workspace_travels() {
    the_workspace_travels(crate::kubernetes::without_claim(), "-s kubernetes -cfg user=1000");
}

#[test]
#[ignore = "needs Slurm"]
fn ctrl_c_ends_the_watching_of_a_clusters_job_and_not_the_job() {
    let Target { sandbox, .. } = crate::slurm::target();
    let line = "echo ready; until [ -e go ]; do sleep 0.1; done";
    let watching = sandbox.start(&["torchx", "run", "-s", "slurm", "--log", "utils.sh", "sh", "-c", line]);
    watching.wait_for("sh/0 ready", 1);
    watching.signal(nix::sys::signal::Signal::SIGINT);
    assert_eq!(watching.finish().code, None);
    sandbox.write("go", "");
    sandbox.run(&["wait", "last"]).expect(0);
}

#[test]
#[ignore = "needs Slurm"]
fn on_slurm_the_workspace_travels_only_to_a_job_dir() {
    let sandbox = the_workspace_travels(crate::slurm::target(), "-s slurm -cfg job_dir=jobs/one");
    assert!(sandbox.dir.join("jobs/one/kept.txt").exists());
    let handle = torchx(&sandbox, "run -s slurm -cfg time=5,comment=hi utils.touch --file in-place").id();
    torchx(&sandbox, &format!("log -t {handle}")).expect(0);
    assert!(handle.starts_with("slurm://torchx/touch-") && sandbox.dir.join("in-place").exists());
}
