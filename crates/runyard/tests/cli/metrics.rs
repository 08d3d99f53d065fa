//! Metrics of scripts that know nothing of runyard.

use serde_json::{Value, json};

use crate::harness::Sandbox;
use crate::torch::with_torch;

/// Each metric's name and its points.
fn curves(sandbox: &Sandbox) -> Value {
    let report = sandbox.run(&["report", "last", "--json"]).expect(0).json();
    let curve =
        |metric: &Value| (metric["name"].as_str().unwrap().to_owned(), metric["curves"][0]["points"].clone());
    Value::Object(report["metrics"].as_array().unwrap().iter().map(curve).collect())
}

#[test]
fn printed_lines_give_steps_curves_and_a_sweeps_best() {
    let sandbox = Sandbox::new();
    // The worker's own line is torn around the printed ones, and the last of those has no end.
    let script = r#"printf '{"own":' >> "$RUNYARD_METRICS"; printf 'iter 1: loss 9\riter 2: loss 5, ok\n' >&2; sleep 0.2
        echo ' 1}' >> "$RUNYARD_METRICS"; printf "iter 3: loss $1""#;
    sandbox.write("train.sh", script);
    let metrics = [r"--metric=step=iter (\d+)", r"--metric=loss=loss (\S+)"];
    sandbox.run(&[&["run"], &metrics[..], &["sh", "train.sh", "0.5"]].concat()).expect(0);
    let curves = curves(&sandbox);
    assert_eq!(
        (&curves["loss"], &curves["own"][0][1]),
        (&json!([[1.0, 9.0], [2.0, 5.0], [3.0, 0.5]]), &json!(1.0))
    );
    assert_eq!(sandbox.status("last")["step"], 3);

    let sweep = [&["sweep", "--grid=x=0.3,0.2,nan"], &metrics[..], &["sh", "train.sh", "{x}"]].concat();
    sandbox.run(&sweep).expect(0);
    let best = sandbox.run(&["status", "last", "--best=loss:min", "--json"]).expect(0).json();
    assert_eq!(best["metrics"]["loss"], 0.2, "{best}");
}

#[test]
fn a_pattern_without_one_group_is_refused() {
    let sandbox = Sandbox::new();
    for (pattern, words) in
        [("loss=loss", "has 0 groups"), ("loss=(", "no regular expression"), ("loss", "write it like")]
    {
        sandbox.run(&["run", "--metric", pattern, "true"]).expect(2).says(words);
    }
    assert!(sandbox.has_no_runs());
}

#[test]
fn a_loss_that_turns_nan_shows_in_status_and_why() {
    let sandbox = Sandbox::new();
    let script = "import runyard\nfor step in range(9): runyard.log(step=step, best_loss=float('inf'), loss=1 if step < 7 else float('nan'))";
    sandbox.run(&["run", "-j2", "python3", "-c", script]).expect(0);
    assert_eq!(sandbox.status("last")["warnings"], json!(["loss became NaN at step 7 in attempt 0"]));
    assert!(sandbox.run(&["why", "last"]).expect(0).stdout.contains("warning: loss became NaN at step 7"));
}

#[test]
#[ignore = "needs PyTorch"]
fn event_files_are_read_and_those_of_other_runs_are_not() {
    let sandbox = with_torch();
    let script = r#"
import os, sys, time
from tensorboard.summary import Writer
from tensorboard.compat.proto import event_pb2, summary_pb2
from tensorboard.summary.writer.event_file_writer import EventFileWriter
train, test = EventFileWriter(sys.argv[1] + "/train"), Writer(sys.argv[1] + "/valid")
for step in (1, 2):
    value = summary_pb2.Summary.Value(tag="loss", simple_value=0.1 * step)
    train.add_event(event_pb2.Event(wall_time=time.time(), step=step, summary=summary_pb2.Summary(value=[value])))
    test.add_scalar("loss", step, step=step)
train.close(), test.close()
os.system(f"mkdir -p other; for f in '{sys.argv[1]}'/train/*; do cp \"$f\" other/events.out.tfevents.{int(time.time())}.host.1.0; done")
"#;
    sandbox.write("train.py", script);
    let expected = json!({"loss": [[1.0, 0.1], [2.0, 0.2]], "valid/loss": [[1.0, 1.0], [2.0, 2.0]]});
    for arguments in [["--name=a", ".hidden"], ["--no-probe", "{output_dir}"]] {
        sandbox.run(&["run", arguments[0], "train.py", arguments[1]]).expect(0);
        assert_eq!((curves(&sandbox), &sandbox.status("last")["step"]), (expected.clone(), &json!(2)));
    }
}
