//! `--notify`, against a webhook of the test's own.

use std::process::Stdio;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};

use crate::conformance::Target;
use crate::harness::{Running, Sandbox, eventually, processes_with, repository};
use crate::slurm::{job_of, slurm};

/// Prints each request's JSON, and answers as its path says. It is also a proxy, and answers for every host itself.
const SERVER: &str = r#"
import http.server, os, ssl, sys, threading
refused = set()
class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        assert self.headers["Content-Type"] == "application/json"
        is_refused = self.path.endswith("flaky") and body not in refused
        refused.add(body)
        if not is_refused:
            os.write(1, body + b"\n")
        if self.path.endswith("hangs"):
            threading.Event().wait()
        self.send_response(503 if is_refused else 404 if self.path.endswith("gone") else 200)
        self.end_headers()
    def do_CONNECT(self):
        self.send_response(200)
        self.end_headers()
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain("server.pem", "server.key")
        Handler(context.wrap_socket(self.connection, server_side=True), self.client_address, self.server)
server = http.server.ThreadingHTTPServer((sys.argv[1], 0), Handler)
threading.Thread(target=server.serve_forever, daemon=True).start()
print("listening on %s:%d" % server.server_address, file=sys.stderr)
sys.stdin.read()
"#;

struct Webhook {
    server: Running,
    address: String,
}

impl Webhook {
    fn start(sandbox: &Sandbox) -> Self {
        Self::beside(sandbox, "local")
    }

    /// On a host that the backend's nodes can reach.
    fn beside(sandbox: &Sandbox, backend: &str) -> Self {
        // The testbed's ssh hosts are Slurm's.
        let backend = if backend == "ssh" { "slurm" } else { backend };
        let testbed = if backend == "docker" && crate::docker::is_podman() { "podman" } else { backend };
        let script = repository().join(format!("testbed/{testbed}.sh"));
        let script = script.to_str().unwrap();
        let enter: &[&str] = match backend {
            "docker" => &[script, "exec"],
            "slurm" | "kubernetes" => &[script, "exec", "head"],
            _ => &[],
        };
        let host = if enter.is_empty() { "127.0.0.1" } else { "$(hostname -I | cut -d' ' -f1)" };
        let mut command = sandbox.administrators("env");
        command.args(enter).args(["sh", "-c", &format!(r#"exec python3 -c "$0" {host}"#), SERVER]);
        let server = Running::start(command.stdin(Stdio::piped()));
        let address = server.rest_of_line("listening on ");
        Self { server, address }
    }

    fn url(&self, behaviour: &str) -> String {
        format!("http://{}/hunter2/{behaviour}", self.address)
    }

    /// All that it has been sent, once that is at least so many.
    fn messages(&self, count: usize) -> Vec<Value> {
        let lines = self.server.wait_for("\"mrkdwn\"", count);
        lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// Each message's event and state.
    fn events(&self, count: usize) -> Vec<String> {
        let event = |message: &Value| format!("{} {}", message["event"], message["state"]).replace('"', "");
        self.messages(count).iter().map(event).collect()
    }
}

impl Target {
    pub fn a_webhook_is_told_and_its_url_is_kept_secret(&self) {
        // Rank 1 fails in the first two attempts. No worker has the URL.
        let script = r#"! env | grep -i 'hunter[2]' || exit 9
            [ "$RUNYARD_ATTEMPT" -lt 2 ] || exit 0; [ "$RANK" = 1 ] || exec sleep 1000; exit 3"#;
        let dry_run = self.start(&["--dry-run", "--json", "true"]).finish().expect(0).json();
        let webhook = Webhook::beside(&self.sandbox, dry_run["backend"].as_str().unwrap());
        let url = webhook.url("");
        let run = |flags: &[&str]| {
            let rest = [flags, &["-vv", "-j", "2x1", "--restarts", "1", "sh", "-c", script]].concat();
            let mut command = self.sandbox.command(&self.arguments(&rest));
            let finished = Running::start(command.env("RUNYARD_NOTIFY", &url)).finish().expect(0);
            assert!(!finished.stdout.contains("hunter2") && !finished.stderr.contains("hunter2"));
            finished
        };
        run(&["--dry-run"]);
        run(&["--dry-run", "--json"]);
        self.sandbox.write("job.yaml", &format!("notify: {url}"));
        self.sandbox.write("other/job.json", &json!({"notify": url}).to_string());
        self.sandbox.write("submit.sh", &format!("runyard run --notify '{url}' true"));
        let id = run(&["-d", "-f", "job.yaml"]).id();
        assert_eq!(webhook.events(2), ["restart running", "end failed"]);
        self.sandbox.run(&["wait", &id]).expect(3);
        self.sandbox.run(&["resume", &id]).expect(0);
        assert_eq!(webhook.events(3), ["restart running", "end failed", "end succeeded"]);
        let messages = webhook.messages(3);
        assert!(messages.iter().all(|message| message["id"] == id && message["name"] == "sh"));
        let notices = Vec::from_iter(messages.iter().map(|message| message["notice_id"].clone()));
        assert_eq!(notices, ["0/restart/1", "0/end/0", "1/end/0"].map(|notice| format!("{id}/{notice}")));
        assert_eq!((&messages[1]["cause"]["rank"], &messages[2]["cause"]), (&json!(1), &Value::Null));
        let found = self.sandbox.shell(r#"grep -rlZ hunter2 "$RUNYARD_HOME" | xargs -0 stat -c '%a %n'"#);
        let record = self.sandbox.home.join("runs").join(&id);
        assert_eq!(found.finish().stdout, format!("600 {}/notify\n", record.display()));
    }
}

#[test]
fn the_text_is_one_plain_line_and_the_json_has_the_step() {
    let sandbox = Sandbox::new();
    let webhook = Webhook::start(&sandbox);
    let script =
        "import runyard\nfor step in range(1, 8): runyard.log(step=step)\nraise OSError('<!channel> & co')";
    sandbox.write("train.py", script);
    sandbox.write("job.yaml", &format!("command: [train.py]\nnotify: {}", webhook.url("flaky")));
    let finished = sandbox.run(&["run", "-f", "job.yaml"]).expect(1);
    assert!(!finished.stderr.contains("webhook"), "{}", finished.stderr);
    let [message] = &webhook.messages(1)[..] else { panic!() };
    let text = message["text"].as_str().unwrap();
    assert!(
        text.contains("failed at step 7: rank 0") && text.ends_with("&lt;!channel&gt; &amp; co."),
        "{text}"
    );
    assert_eq!((&message["step"], &message["mrkdwn"]), (&json!(7), &json!(false)));
    assert_eq!(message["cause"]["message"], "OSError: <!channel> & co");
    assert!(message["cause"].get("stderr").is_none());
}

#[test]
fn a_sweeps_records_have_no_copy_of_a_job_file_with_a_url() {
    let sandbox = Sandbox::new();
    let webhook = Webhook::start(&sandbox);
    sandbox.write("job.yaml", &format!("command: [echo, '{{x}}']\nnotify: '{}'", webhook.url("")));
    sandbox.run(&["sweep", "-f", "job.yaml", "--grid", "x=1"]).expect(0);
    assert_eq!(webhook.events(1), ["end succeeded"]);
    let found = sandbox.shell(r#"grep -rlZ hunter2 "$RUNYARD_HOME" | xargs -0 basename -a"#).finish();
    assert_eq!(found.stdout, "notify\n");
}

#[test]
fn a_stall_is_told() {
    let sandbox = Sandbox::new();
    let webhook = Webhook::start(&sandbox);
    let script = "import runyard, time\nfor step in range(1, 8): runyard.log(step=step); time.sleep(0.1)\ntime.sleep(1000)";
    sandbox.write("train.py", script);
    let id = sandbox.run(&["run", "-d", "--notify", &webhook.url(""), "train.py"]).id();
    assert_eq!(webhook.messages(1)[0]["step"], 7);
    assert_eq!(processes_with(&webhook.url("")), [0; 0]);
    sandbox.run(&["cancel", &id]).expect(0);
    assert_eq!(webhook.events(2), ["stall running", "end cancelled"]);
}

#[test]
fn tasks_and_each_point_of_a_sweep_are_told_of() {
    let sandbox = Sandbox::new();
    let webhook = Webhook::start(&sandbox);
    let notify = webhook.url("");
    let tasks = json!({"tasks": {"only": {"command": ["true"], "range": "0-1"}}, "notify": notify});
    sandbox.write("tasks.json", &tasks.to_string());
    sandbox.run(&["run", "-f", "tasks.json"]).expect(0);
    let sweep = json!({"command": ["test", "{n}", "=", "1"], "grid": {"n": [1, 2]}});
    sandbox.write("sweep.json", &sweep.to_string());
    sandbox.run(&["sweep", "-d", "--max-parallel", "1", "--notify", &notify, "-f", "sweep.json"]).expect(0);
    assert_eq!(webhook.events(3), ["end succeeded", "end succeeded", "end failed"]);
}

#[test]
fn a_new_leader_goes_on_telling_and_a_client_tells_of_a_lost_run() {
    let sandbox = Sandbox::new();
    let webhook = Webhook::start(&sandbox);
    let flags = ["run", "-d", "-j", "2x1", "--restarts", "1", "--notify", &webhook.url("")];
    let id = sandbox.run(&[&flags[..], &["sh", "-c", "echo agent $PPID; exec sleep 1000"]].concat()).id();
    let kill_all = |pids: Vec<i32>| {
        for signal in [Signal::SIGSTOP, Signal::SIGKILL] {
            pids.iter().for_each(|pid| _ = kill(Pid::from_raw(*pid), signal));
        }
    };
    let logs = sandbox.wait_for_log(&id, "agent", 2);
    kill_all(logs.lines().map(|line| line.rsplit(' ').next().unwrap().parse().unwrap()).collect());
    assert_eq!(webhook.events(1), ["restart running"]);
    sandbox.wait_for_log(&id, "agent", 4);
    kill_all(processes_with(&format!("--record\0{}", sandbox.home.join("runs").join(&id).display())));
    eventually("the loss", || (sandbox.status(&id)["state"] == "lost").then_some(()));
    sandbox.run(&["wait", &id]).expect(125);
    assert_eq!(webhook.events(2), ["restart running", "end lost"]);
}

#[test]
#[ignore = "needs Slurm"]
fn on_slurm_an_end_by_scancel_is_told_once_also_after_a_requeue() {
    let target = crate::slurm::target();
    let webhook = Webhook::beside(&target.sandbox, "slurm");
    let rest = ["-d", "--notify", &webhook.url(""), "sh", "-c", "echo ready; exec sleep 1000"];
    let id = target.start(&rest).finish().id();
    target.sandbox.wait_for_log(&id, "ready", 1);
    let job = job_of(&target, &id);
    slurm("scontrol", &["requeue", &job]);
    target.sandbox.wait_for_log(&id, "ready", 2);
    slurm("scancel", &[&job]);
    assert_eq!(webhook.events(1), ["end cancelled"]);
    target.sandbox.run(&["wait", &id]).expect(130);
    assert_eq!(webhook.events(1), ["end cancelled"]);
}

#[test]
fn a_webhook_that_fails_leaves_a_warning_and_changes_nothing_else() {
    let sandbox = Sandbox::new();
    let webhook = Webhook::start(&sandbox);
    for (behaviour, reason) in
        [("hangs", "it did not answer in time"), ("gone", "it answered with status 404")]
    {
        let flags = ["run", "--restarts", "1", "--notify", &webhook.url(behaviour)];
        let finished = sandbox.run(&[&flags[..], &["sh", "-c", "test $RUNYARD_ATTEMPT = 1"]].concat());
        let stderr = finished.expect(0).says(&format!("the run's end: {reason}")).stderr;
        assert!(!stderr.contains("hunter2") && !stderr.contains(&webhook.address), "{stderr}");
        assert!(sandbox.status("last")["warnings"].to_string().contains(&format!("restart: {reason}")));
    }
    assert_eq!(webhook.events(4), ["restart running", "end succeeded"].repeat(2));
}

#[test]
fn https_goes_through_the_proxy_and_checks_the_certificate() {
    let mut sandbox = Sandbox::new();
    let make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -subj /CN=test \
        -keyout server.key -out server.pem -addext subjectAltName=DNS:hook.invalid -addext basicConstraints=CA:FALSE";
    sandbox.shell(make).finish().expect(0);
    let webhook = Webhook::start(&sandbox);
    sandbox.set("HTTPS_PROXY", &webhook.address);
    sandbox.set("RUNYARD_NOTIFY", "https://hook.invalid/hunter2");
    sandbox.run(&["run", "false"]).expect(1).says("TLS failed");
    let trust = format!("SSL_CERT_FILE={}/server.pem", sandbox.dir.display());
    sandbox.run(&["run", "-e", &trust, "true"]).expect(0);
    assert_eq!(webhook.events(1), ["end succeeded"]);
}

#[test]
fn a_bad_url_is_refused_and_no_error_quotes_one() {
    let mut sandbox = Sandbox::new();
    let refuse = |sandbox: &Sandbox, arguments: &[&str], words: &str| {
        let stderr = sandbox.run(arguments).expect(2).says(words).stderr;
        assert!(!stderr.contains("hunter2") && sandbox.has_no_runs(), "{stderr}");
    };
    for url in [
        "hunter2",
        "ftp://a.invalid/hunter2",
        "https:///hunter2",
        "http://a.invalid:99999/hunter2",
        "http://a.invalid/ hunter2",
        "",
    ] {
        refuse(&sandbox, &["run", "--notify", url, "true"], "`notify` is not an http or https URL");
    }
    for (file, words) in [
        ("command: [a]\nnotify: a.invalid/hunter2", "job.yaml:2"),
        ("command: [a]\nnotify: [https://a.invalid/hunter2]", "job.yaml:2"),
        (r#"{"command": ["a"], "notify": "https://a.invalid/hunter2", "nodes": 0}"#, "job.yaml:1"),
    ] {
        sandbox.write("job.yaml", file);
        refuse(&sandbox, &["run", "-f", "job.yaml"], words);
    }
    sandbox.set("RUNYARD_NOTIFY", "hunter2");
    refuse(&sandbox, &["run", "true"], "RUNYARD_NOTIFY is not");
}
