//! `--on`, through the real sshd of a Slurm node, from a client whose files the cluster has no path to.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::sys::signal::Signal;
use serde_json::json;

use crate::harness::{Finished, Running, Sandbox, eventually, repository, require};
use crate::sessions::local_port;
use crate::terminal::converse;

/// Gives the account a home of this test's own, and a shell that greets. It notes each login.
const SSH: &str = r#"#!/bin/bash
words=("$@")
case ${words[-1]} in
exec*) words[-1]="export XDG_CACHE_HOME=\$HOME/.cache PATH=$CLUSTER_HOME/bin:\$PATH HOME=$CLUSTER_HOME SHELL=$CLUSTER_SHELL; cd; printf Welcome; exec \$SHELL -c $(printf %q "${words[-1]}")" ;;
esac
[[ " $* " != *" -N "* ]] || echo >>"$CLUSTER_HOME/logins"
exec /usr/bin/ssh -F "$RUNYARD_TEST_SSH_CONFIG" $(cat "$CLUSTER_HOME/flags" 2>/dev/null) "${words[@]}"
"#;

/// Runs runyard where its project and its home are below /mnt.
const RUNYARD: &str = r#"#!/bin/bash
exec unshare --mount bash -c 'mount --bind "$LAPTOP" /mnt && cd "/mnt${PWD#"$LAPTOP"}" && RUNYARD_HOME=/mnt/home exec "$0" "$@"' "$REAL_RUNYARD" "$@"
"#;

struct Laptop {
    sandbox: Sandbox,
    cluster_home: tempfile::TempDir,
    sockets: tempfile::TempDir,
}

impl Laptop {
    fn new() -> Self {
        require("RUNYARD_TEST_SSH_CONFIG");
        let (mut sandbox, [cluster_home, sockets]) =
            (Sandbox::new(), [(); 2].map(|()| tempfile::tempdir_in("/tmp").unwrap()));
        let (path, conf) = (require("PATH"), require("SLURM_CONF"));
        let write = |name, text: String| std::fs::write(cluster_home.path().join(name), text).unwrap();
        write(
            ".bash_profile",
            format!("echo Maintenance is on Monday; export PATH={path} SLURM_CONF={conf}"),
        );
        write(
            ".login",
            format!("echo Maintenance is on Monday; setenv PATH {path}; setenv SLURM_CONF {conf}\n"),
        );
        let bin = sandbox.write("../bin/ssh", SSH).parent().unwrap().canonicalize().unwrap();
        sandbox.write("../bin/runyard", RUNYARD);
        let text = |path: &Path| path.to_str().unwrap().to_owned();
        for (name, value) in [
            ("PATH", format!("{}:{path}", bin.display())),
            ("RUNYARD", text(&bin.join("runyard"))),
            ("REAL_RUNYARD", crate::harness::RUNYARD.to_owned()),
            ("LAPTOP", text(bin.parent().unwrap())),
            ("CLUSTER_HOME", text(cluster_home.path())),
            ("CLUSTER_SHELL", "/bin/bash".to_owned()),
            ("XDG_RUNTIME_DIR", text(sockets.path())),
        ] {
            sandbox.set(name, &value);
        }
        Self { sandbox, cluster_home, sockets }
    }

    fn start(&self, line: &str) -> Running {
        self.sandbox.shell(&format!("exec runyard {line}"))
    }

    fn run(&self, line: &str) -> Finished {
        self.start(line).finish()
    }

    /// Ends the connection, as a closed lid does.
    fn cut(&self) {
        let folders = std::fs::read_dir(self.sockets.path()).unwrap().flatten();
        for socket in folders.flat_map(|folder| std::fs::read_dir(folder.path()).unwrap().flatten()) {
            let _ = std::process::Command::new("ssh")
                .arg("-S")
                .arg(socket.path())
                .args(["-O", "exit", "node1"])
                .output();
        }
    }

    fn mirror(&self) -> PathBuf {
        let mirrors =
            std::fs::read_dir(self.cluster_home.path().join(".local/state/runyard/mirrors.0")).unwrap();
        mirrors.flatten().map(|entry| entry.path().join("my project")).find(|path| path.exists()).unwrap()
    }
}

impl Drop for Laptop {
    fn drop(&mut self) {
        self.cut();
    }
}

#[test]
#[ignore = "needs Slurm"]
fn a_run_is_submitted_and_then_found_with_no_flag_and_one_login() {
    let laptop = Laptop::new();
    let sandbox = &laptop.sandbox;
    let script = "#!/bin/sh\necho $(hostname) $(cat word) $(git rev-parse HEAD) $TOKEN ${LOCAL-unset} $(ls -A)\ncp word $RUNYARD_OUTPUT_DIR; echo kept >made";
    for (name, text) in [
        ("job.sh", script),
        ("word", "one"),
        ("old", ""),
        (".gitignore", "meta"),
        ("meta", "65"),
        (".env", "KEY=1"),
    ] {
        sandbox.write(name, text);
    }
    let commit = "git init -q && git add .gitignore job.sh && git -c user.name=a -c user.email=a@b commit -qm first && git rev-parse HEAD";
    let commit = sandbox.shell(commit).finish().expect(0).stdout.trim().to_owned();
    let submit = "TOKEN=hidden LOCAL=1 runyard run --on node1 -b slurm -o exclude=node1,node3 --secret TOKEN /mnt/my\\ project/job.sh";
    let first =
        sandbox.shell(submit).finish().expect(0).says("stay behind, unless --include sends them: meta");
    assert_eq!(
        first.stdout,
        format!("node2 one {commit} hidden unset .git .gitignore .runyard-sizes job.sh meta old word\n")
    );
    let first = laptop.run("status last --json").expect(0).json()["id"].as_str().unwrap().to_owned();

    let unchanged = || laptop.mirror().join("job.sh").metadata().unwrap().ino();
    let before = unchanged();
    sandbox.write("word", "two");
    std::fs::remove_file(sandbox.dir.join("old")).unwrap();
    let second = laptop.run("run --on node1 -b slurm -d ./job.sh").id();
    assert_eq!(unchanged(), before);
    laptop.run(&format!("wait {second}")).expect(0);
    laptop.run("logs last").expect(0).prints(" two ").prints("meta word\n");
    laptop.run(&format!("cp {first}:word first")).expect(0);
    laptop.run("cp last: all").expect(0);
    assert_eq!(
        ["first", "all/word", "all/working-folder/made"].map(|name| sandbox.read(name)),
        ["one", "two", "kept\n"]
    );
    laptop.run("cp last:nothing .").expect(2).says("there is no");
    laptop.run("report last").expect(0);
    assert!(sandbox.read(&format!("{second}.html")).contains(&second));

    laptop.run("run --on node1 -b slurm sh -c 'cat meta || true'").expect(157).says("--include meta");
    laptop.run("rm last --output").expect(0);
    let here = laptop.run("run -d true").id();
    let listed = laptop.run("list --json").expect(0).json();
    let listed = Vec::from_iter(listed.as_array().unwrap().iter().map(|run| json!([run["id"], run["on"]])));
    assert_eq!(json!(listed), json!([[here, null], [second, "node1"], [first, "node1"]]));
    assert_eq!(laptop.run("wait last --json").expect(0).json()["id"], here);
    assert_eq!(std::fs::read_to_string(laptop.cluster_home.path().join("logins")).unwrap(), "\n");
}

#[test]
#[ignore = "needs Slurm"]
fn cuts_lose_no_line_and_start_no_job_twice() {
    let laptop = Laptop::new();
    laptop.run("list --on node1").expect(0);
    let stop = laptop.cluster_home.path().join("stop");
    let count =
        format!("n=0; until [ -e {} ]; do echo $n; n=$((n + 1)); sleep 0.01; done; echo end", stop.display());
    let running = laptop.start(&format!("run --on node1 -b slurm sh -c '{count}'"));
    running.wait_for("0\n", 1);
    // After the first cut, the name leads to another login node.
    let between_nodes = format!(
        "#!/bin/sh\nexec /usr/bin/ssh -o ProxyCommand=none -F {} \"$@\"",
        require("RUNYARD_TEST_SSH_CONFIG")
    );
    laptop.sandbox.write(laptop.cluster_home.path().join("bin/ssh").to_str().unwrap(), &between_nodes);
    for cuts in 1..=3 {
        if cuts == 2 {
            std::fs::write(laptop.cluster_home.path().join("flags"), "-o HostName=node2").unwrap();
        }
        laptop.cut();
        running.wait_for("connected to node1 again", cuts);
    }
    std::fs::write(stop, "").unwrap();
    let printed = running.finish().expect(0).stdout;
    let numbers = String::from_iter((0..printed.lines().count() - 1).map(|number| format!("{number}\n")));
    assert_eq!(printed, numbers + "end\n");

    // The server has begun, and waits in the profile.
    let (profile, gate) =
        (laptop.cluster_home.path().join(".bash_profile"), laptop.cluster_home.path().join("gate"));
    nix::unistd::mkfifo(&gate, nix::sys::stat::Mode::S_IRWXU).unwrap();
    std::fs::write(profile, "cat gate; rm gate").unwrap();
    let submitting = laptop.start("run --on node1 -d true");
    let open = std::fs::File::create(gate).unwrap();
    laptop.cut();
    drop(open);
    let id = submitting.finish().id();
    let listed = laptop.run("list --json").expect(0).json();
    assert_eq!((listed.as_array().unwrap().len(), &listed[0]["id"]), (2, &json!(id)));
}

#[test]
#[ignore = "needs Slurm"]
fn ctrl_c_cancels_and_a_closed_terminal_does_not() {
    let laptop = Laptop::new();
    let start = || {
        let running = laptop.start("run --on node1 -b slurm sh -c 'echo ready; exec sleep 1000'");
        running.wait_for("ready", 1);
        running
    };
    // The cancel waits for the connection, on which nothing else is then said.
    let running = start();
    laptop.cut();
    running.signal(Signal::SIGINT);
    running.finish().expect(130);
    let running = start();
    running.signal(Signal::SIGHUP);
    assert_eq!(running.finish().code, None);
    laptop.run("exec last true").expect(0);
    laptop.run("cancel last").expect(0);
}

#[test]
#[ignore = "needs Slurm"]
fn a_sites_login_serves_sweeps_maps_and_resumes_under_csh() {
    let mut laptop = Laptop::new();
    laptop.sandbox.set("CLUSTER_SHELL", "/bin/tcsh");
    laptop.sandbox.set("RUNYARD_CLUSTER", "campus");
    let sandbox = &laptop.sandbox;
    let site = "default: {}\ncampus: {login: node1, backend: slurm, detect: {hostname: ^node}, env: {SITE: '${oc.env:SSH_CLIENT}'}}";
    sandbox.write("../user-config/runyard/teams/default.yaml", site);
    sandbox.write("point.sh", "#!/bin/sh\necho ${SITE:+remote} $1; [ $1 = 1 ]");
    let swept = laptop.run("sweep --json --grid x=1,2 ./point.sh {x}").expect(1).json();
    let failed = swept["points"][1]["id"].as_str().unwrap();
    laptop.run(&format!("logs {failed}")).expect(0).prints("remote 2");
    assert_eq!(laptop.run("status last").expect(0).stderr.matches("warning").count(), 0);
    sandbox.write("point.sh", "#!/bin/sh\necho mended $1");
    laptop.run(&format!("resume {failed} --new-code")).expect(0).prints("mended 2");
    sandbox
        .shell("printf 'a\\nb\\n' | runyard map --lines - echo item {}")
        .finish()
        .expect(0)
        .prints("item a")
        .prints("item b");
}

#[test]
#[ignore = "needs Slurm"]
fn stdin_a_terminal_and_a_port_reach_a_worker() {
    let laptop = Laptop::new();
    let sandbox = &laptop.sandbox;
    assert_eq!(
        sandbox.shell("seq 50000 | runyard run --on node1 wc -l").finish().expect(0).stdout,
        "50000\n"
    );
    let server = "import socket\nserver = socket.create_server(('127.0.0.1', 0))\nprint(server.getsockname()[1])\nwhile peer := server.accept()[0]:\n    peer.sendall(peer.recv(9).upper()); peer.close()";
    sandbox.write("server.py", server);
    let id = laptop.run("run --on node1 -d server.py").id();
    let port = eventually("its port", || laptop.run("logs last").expect(0).stdout.trim().parse::<u16>().ok());
    let forward = laptop.start(&format!("forward {id} 0:{port}"));
    let (mut stream, mut answer) =
        (TcpStream::connect(("127.0.0.1", local_port(&forward))).unwrap(), String::new());
    stream.write_all(b"hello").and_then(|()| stream.read_to_string(&mut answer)).unwrap();
    assert_eq!(answer, "HELLO");
    converse(
        sandbox,
        &[
            ["stty rows 31 cols 97; runyard exec last -- env PS1=in$((6 * 7)) sh\n", "in42"],
            ["hostname; stty size\n", "node1\r\n31 97"],
            ["exit 5\n", "$ "],
            ["echo status $?\n", "status 5"],
        ],
    );
    laptop.run("cancel last").expect(0);
    forward.finish().expect(0);
}

#[test]
#[ignore = "needs Slurm"]
fn a_function_is_called_there() {
    let mut laptop = Laptop::new();
    let python = require("RUNYARD_TEST_EMBEDDING_PYTHON");
    let profile = format!("export PATH={}:$PATH", Path::new(&python).parent().unwrap().display());
    std::fs::write(laptop.cluster_home.path().join(".bash_profile"), profile).unwrap();
    laptop.sandbox.set("PYTHONPATH", repository().join("python").to_str().unwrap());
    laptop.sandbox.write("helper.py", "FACTOR = 3");
    let script = "import runyard, socket, helper\nprint(runyard.submit(lambda x: (socket.gethostname(), x * helper.FACTOR), 14, on='node1').result())";
    laptop.sandbox.write("main.py", script);
    let ran = laptop.sandbox.shell(&format!("RUNYARD_BINARY=$RUNYARD {python} main.py")).finish();
    assert_eq!(ran.expect(0).stdout, "[('node1', 42)]\n");
}

#[test]
#[ignore = "needs Slurm"]
fn runs_on_the_login_node_itself_leave_nothing_for_the_next() {
    let laptop = Laptop::new();
    for (name, text) in [("results.csv", "loss\n"), (".gitignore", "local.cfg"), ("local.cfg", "5")] {
        laptop.sandbox.write(name, text);
    }
    laptop.run("run --on node1 sh -c 'echo 0.5 >>results.csv; echo own >own'").expect(0);
    std::fs::write(laptop.mirror().join("results.csv"), "edited there").unwrap();
    let second = laptop.run("run --on node1 sh -c 'cat results.csv; [ ! -e own ]'");
    assert_eq!(second.expect(0).says("results.csv was changed on that machine").stdout, "loss\n");
    laptop.run("run --on node1 sh -c 'cat local.cfg || true'").expect(157).says("--include local.cfg");
    laptop.run("run --on node1 --in-place true").expect(2).says("leave out --in-place");
    laptop.run("run --on node1 --output-dir out true").expect(2).says("an absolute path");
    laptop.run("run --on nobody@node1 true").expect(125).says("make `ssh nobody@node1` work first");
    laptop.run("run --on=-oProxyCommand=true true").expect(2).says("is not a host");
    assert_eq!(laptop.run("list").expect(0).stderr, "");
    laptop.cut();
    laptop.run("list").expect(0).says("you are not logged in to node1");
}

#[test]
#[ignore = "needs Slurm"]
fn more_commands_run_at_once_than_one_connection_takes() {
    let laptop = Laptop::new();
    laptop.run("run --on node1 -d sh -c 'echo ready; exec sleep 1000'").id();
    let followers = [(); 11].map(|()| laptop.start("logs last -f"));
    followers.iter().for_each(|follower| drop(follower.wait_for("ready", 1)));
    laptop.run("cancel last").expect(0);
    followers.into_iter().for_each(|follower| drop(follower.finish().expect(0)));
}
