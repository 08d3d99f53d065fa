//! `runyard report`.

use std::net::TcpListener;
use std::process::Command;

use serde_json::{Value, json};

use crate::harness::{Running, Sandbox, repository};

/// Once the page has loaded, it puts what it finds in the page's place.
const PROBE: &str = r#"<script id="probe">addEventListener("load", () => {
  const found = {
    text: document.body.textContent,
    hacked: window.hacked ?? false,
    loaded: performance.getEntriesByType("resource").map(entry => entry.name),
    foreign: document.querySelectorAll("script:not(#probe), img, iframe, [onerror], [src], [href]:not([href^='#'], [href^='data:'])").length,
    plots: [...document.querySelectorAll("path.colour0")].filter(path => path.getBoundingClientRect().width > 100).length,
    overflow: document.documentElement.scrollWidth - innerWidth,
  };
  document.documentElement.textContent = "FOUND " + JSON.stringify(found).replace(/[<>&]/g, it => "\\u00" + it.charCodeAt().toString(16)) + " END";
})</script>"#;

fn history(sandbox: &Sandbox, run: &str) -> Value {
    sandbox.run(&["report", run, "--json"]).expect(0).json()
}

fn phases(timeline: &Value) -> Vec<&str> {
    timeline.as_array().unwrap().iter().map(|stretch| stretch["phase"].as_str().unwrap()).collect()
}

#[test]
fn a_hang_is_not_productive_and_metrics_go_on_across_attempts() {
    let sandbox = Sandbox::new();
    let script = r#"
import os, time, runyard
def stuck_here():
    time.sleep(1000)
attempt = int(os.environ["RUNYARD_ATTEMPT"])
for step in range(attempt * 5, attempt * 5 + 10):
    runyard.log(step=step, loss=1 / (step + 1))
    print(step)
    time.sleep(0.02)
if attempt == 0:
    stuck_here()
"#;
    sandbox.write("train.py", script);
    // Samples come more often than the time-out, so this also shows that they are no progress.
    sandbox.run(&["run", "--restarts", "1", "--hang-timeout", "6s", "train.py"]).expect(0);
    let history = history(&sandbox, "last");
    let timeline = phases(&history["timeline"]);
    assert_eq!(timeline[..4], ["queued", "starting", "productive", "redone"]);
    assert_eq!((timeline[4], &history["redone_steps"]), ("stalled", &json!(5)));
    assert_eq!(timeline.iter().filter(|phase| **phase == "productive").count(), 2);
    let seconds = |phase: &str| history["seconds_by_phase"][phase].as_f64().unwrap();
    let sum: f64 = history["seconds_by_phase"].as_object().unwrap().keys().map(|phase| seconds(phase)).sum();
    assert!(
        (sum - history["seconds"].as_f64().unwrap()).abs() < 0.01 && seconds("stalled") >= 5.99,
        "{history}"
    );
    assert_eq!(history["incidents"][0]["stacks"][0]["frames"][0]["function"], "stuck_here");
    assert_eq!(history["metrics"][0]["curves"][1]["points"][0], json!([5.0, 1.0 / 6.0]));
    assert_eq!(history["resources"][1]["name"], "mib");

    let path = sandbox.run(&["report", "last"]).id();
    assert!(sandbox.read(&path).contains("stuck_here"));
    sandbox.run(&["report", "last", "--output", "no/such.html"]).expect(2).says("cannot write no/such.html");
}

#[test]
fn an_old_record_has_a_timeline_even_when_damaged() {
    let sandbox = Sandbox::new();
    let (old, record) =
        (repository().join("crates/runyard/tests/records/format-1"), sandbox.home.join("runs/old"));
    std::fs::create_dir_all(sandbox.home.join("runs")).unwrap();
    assert!(Command::new("cp").arg("-r").args([&old, &record]).status().unwrap().success());
    let whole = history(&sandbox, "old");
    assert_eq!((&whole["nodes"][1]["name"], &whole["metrics"]), (&json!("node1"), &json!([])));
    assert_eq!(phases(&whole["nodes"][1]["timeline"])[..3], ["starting", "productive", "stopping"]);
    assert_eq!(whole["incidents"][1]["has_ended_the_run"], true);

    let mut rng =
        std::iter::successors(Some(1u32), |seed| Some(seed.wrapping_mul(747_796_405).wrapping_add(1)));
    for name in
        ["plan.json", "agents/launch0.node1.x.index", "agents/launch9.x.usage", "logs/rank0.attempt0.metrics"]
    {
        std::fs::write(
            record.join(name),
            Vec::from_iter(rng.by_ref().take(5_000).map(|word| (word >> 24) as u8)),
        )
        .unwrap();
    }
    let page = sandbox.run(&["report", "old", "--output", "-"]).expect(0).stdout;
    assert!(page.contains("plan.json is damaged") && page.contains("2 times, on node1"), "{page}");
}

#[test]
#[ignore = "needs Chromium"]
fn in_a_browser_hostile_text_stays_text_and_nothing_is_loaded() {
    let (sandbox, bait) = (Sandbox::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    let hostile = format!(
        "\"'></title></pre></svg><script>hacked=true</script><img src=http://{}/ onerror=hacked=true>&lt;",
        bait.local_addr().unwrap()
    );
    let script = r#"
import sys, runyard
for step in range(2):
    runyard.log(step=step, **{"metric " + sys.argv[1]: step})
print("printed", sys.argv[1])
raise ValueError(sys.argv[1])
"#;
    sandbox.run(&["run", "python3", "-c", script, &hostile]).expect(1);
    let agents = std::path::Path::new(sandbox.status("last")["dir"].as_str().unwrap()).join("agents");
    let name = format!("node {hostile}");
    let joined = json!({"time": jiff::Timestamp::now(), "event": "gathered", "nodes": [name], "workers": 1});
    std::fs::write(agents.join("launch0.node1.x.events"), format!("{joined}\n")).unwrap();
    std::fs::write(
        agents.join("launch0.node1.x.usage"),
        json!({"time": joined["time"], "node": name}).to_string(),
    )
    .unwrap();

    // Without its policy, the page has only its escaping to rely on, and the probe can run.
    let page = sandbox.run(&["report", "last", "--output", "-"]).expect(0).stdout;
    assert!(page.contains(r#"http-equiv="Content-Security-Policy" content="default-src 'none';"#));
    let page =
        page.replacen("Content-Security-Policy", "none", 1).replacen("<head>", &format!("<head>{PROBE}"), 1);
    let mut browser = sandbox.program("chromium");
    browser.env("HOME", &sandbox.dir).env("XDG_CONFIG_HOME", &sandbox.dir);
    // Chromium's sandbox refuses root.
    browser.args([
        "--headless",
        "--no-sandbox",
        "--disable-gpu",
        "--no-proxy-server",
        "--window-size=500,900",
    ]);
    browser.args([
        "--disable-background-networking",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    ]);
    let dom = Running::start(browser.arg("--dump-dom").arg(sandbox.write("page.html", &page)))
        .finish()
        .expect(0)
        .stdout;

    let found = dom.split_once("FOUND ").and_then(|(_, rest)| rest.split_once(" END")).expect(&dom).0;
    let mut found: Value = serde_json::from_str(found).unwrap();
    let text = found["text"].take();
    for place in ["[0] printed", "ValueError:", "metric", "node"] {
        assert!(text.as_str().unwrap().contains(&format!("{place} {hostile}")), "{place}: {text}");
    }
    assert!(found["overflow"].take().as_i64().unwrap() <= 0 && found["plots"].take().as_i64() > Some(0));
    assert_eq!(
        [&found["hacked"], &found["loaded"], &found["foreign"]],
        [&json!(false), &json!([]), &json!(0)]
    );
    bait.set_nonblocking(true).unwrap();
    assert!(bait.accept().is_err());
}
