//! A point's result comes from its own training, on the data and the variables that its sweep was submitted with.

use crate::harness::{Finished, Sandbox};
use crate::sweeps::column;

/// Resumes from the file in its first argument, and saves to that in its second.
const TRAIN: &str = r#"
import os, sys
print(open(sys.argv[1]).read() if os.path.exists(sys.argv[1]) else "afresh")
os.makedirs(os.path.dirname(sys.argv[2]) or ".", exist_ok=True)
open(sys.argv[2], "w").write(sys.argv[3])
"#;

fn sweep(sandbox: &Sandbox, rest: &str) -> Finished {
    sandbox.shell(&format!(r#""$RUNYARD" sweep --json --max-parallel 1 {rest}"#)).finish()
}

fn first_log(sandbox: &Sandbox, finished: Finished) -> String {
    sandbox.run(&["logs", finished.expect(0).json()["points"][0]["id"].as_str().unwrap()]).stdout
}

#[test]
fn a_point_that_resumes_a_checkpoint_of_the_project_is_ended_unless_that_was_asked_for() {
    for (old, new) in [("model.pt", "model.pt"), ("out/checkpoint-5/m.bin", "out/checkpoint-10/m.bin")] {
        let sandbox = Sandbox::new();
        sandbox.write(".gitignore", "out\n");
        sandbox.write("train.py", TRAIN);
        sandbox.write("go.sh", &format!("python3 train.py {old} {new} $1"));
        sandbox.write(old, "trial");
        sweep(&sandbox, "--grid x=1 sh go.sh {x}").expect(1).says("this point would resume from");
        for (flag, start) in [("--exclude", "afresh\n"), ("--include", "trial\n")] {
            assert_eq!(
                first_log(
                    &sandbox,
                    sweep(&sandbox, &format!("--rerun {flag} {old} --grid x=1 sh go.sh {{x}}"))
                ),
                start
            );
        }
        let tuned = sweep(&sandbox, &format!("--grid x=1 train.py {old} tuned.pt {{x}}"));
        assert_eq!(first_log(&sandbox, tuned), "trial\n");
    }
}

#[test]
fn points_do_not_overwrite_a_checkpoint_that_a_link_or_an_absolute_path_leads_them_all_to() {
    let sandbox = Sandbox::new();
    sandbox.write("train.py", TRAIN);
    sandbox.shell("mkdir ../scratch; ln -s ../scratch out").finish().expect(0);
    for (path, file) in [("out/model.pt", "out/model.pt"), (r#""$PWD/model.pt""#, "model.pt")] {
        let finished = sweep(&sandbox, &format!("--grid x=1,2 train.py none {path} {{x}}"));
        let status = finished.expect(1).says("another point has written").json();
        assert_eq!(column(&status, "/state"), serde_json::json!(["succeeded", "failed"]));
        assert_eq!(sandbox.read(file), "1");
    }
    sweep(&sandbox, "--grid x=1,2 train.py none out/{x}/model.pt {x}").expect(0);
}

#[test]
fn linked_data_that_has_changed_is_an_edit_and_no_point_of_the_old_code_reads_it() {
    let sandbox = Sandbox::new();
    sandbox.write(".gitignore", "big\nmany\n");
    (0..2_100).for_each(|n| drop(sandbox.write(&format!("many/{n}"), "1")));
    sandbox.write("big", &"1".repeat(2 << 20));
    for (file, edited) in [("big", "big"), ("many/7", "many")] {
        let line = |flags: &str| format!("{flags} sh -c 'head -c1 {file}' {{x}}");
        sweep(&sandbox, &line("--grid x=1")).expect(0);
        sandbox.write(file, &"2".repeat(2 << 20));
        sweep(&sandbox, &line("--grid x=1,2")).expect(2).says(&format!(":\n  {edited}\n"));
        sweep(&sandbox, &line("--keep-code --grid x=1,2"))
            .expect(1)
            .says("has changed since the sweep was submitted");
        sweep(&sandbox, &line("--new-code --grid x=1,2")).expect(0).says("different versions");
    }
}

#[test]
fn an_ignored_file_that_the_code_mentions_is_an_edit_when_it_comes_or_goes() {
    let sandbox = Sandbox::new();
    sandbox.write(".gitignore", "*.pkl\n");
    sandbox.write("t.py", "import os; print(os.path.exists('meta.pkl'))");
    let again = |flags: &str| sweep(&sandbox, &format!("{flags} --grid x=1 t.py {{x}}"));
    again("").expect(0);
    sandbox.write("other.pkl", "1");
    again("").expect(0);
    sandbox.write("meta.pkl", "1");
    again("").expect(2).says(":\n  meta.pkl\n");
    again("--rerun").expect(0);
    again("--exclude meta.pkl").expect(2).says(":\n  meta.pkl\n");
}

#[test]
fn points_are_resumed_only_with_their_variables_and_their_python() {
    let sandbox = Sandbox::new();
    sandbox.write("t.sh", "echo $MAX_TOKENS $WIDTH; test $RUNYARD_ATTEMPT != 0");
    sandbox.write("../other/python3", "#!/bin/sh\n");
    let with =
        |variables: &str, rest: &str| sandbox.shell(&format!(r#"{variables} "$RUNYARD" {rest}"#)).finish();
    with("MAX_TOKENS=7", "sweep --grid x=1 sh t.sh {x}").expect(1);
    for (variables, name) in [
        ("", "$MAX_TOKENS"),
        ("MAX_TOKENS=7 WIDTH=1", "$WIDTH"),
        ("MAX_TOKENS=7 PATH=../other:$PATH", "$PATH"),
    ] {
        with(variables, "resume last").expect(2).says(&format!("{name} has changed"));
    }
    with("MAX_TOKENS=7", "resume last").expect(0);
}

#[test]
fn new_code_does_not_bring_back_what_a_point_has_deleted() {
    let sandbox = Sandbox::new();
    sandbox.write("todo/a", "a");
    sandbox.write("t.sh", "mkdir done; mv todo/a done; false");
    sweep(&sandbox, "--grid x=1 sh t.sh {x}").expect(1);
    sandbox.write("t.sh", "find todo done -type f");
    assert_eq!(first_log(&sandbox, sweep(&sandbox, "--new-code --grid x=1 sh t.sh {x}")), "done/a\n");
}

#[test]
fn a_point_that_gets_past_its_snapshot_to_edited_code_is_ended() {
    let sandbox = Sandbox::new();
    sandbox.write("src/kit.py", "print('old')");
    sandbox.write("go.sh", "export PYTHONPATH=.; .venv/bin/python -c 'import kit'");
    let install =
        r#"python3 -m venv --without-pip .venv; cd .venv/lib/*/site-packages; echo "$OLDPWD/src" >kit.pth"#;
    sandbox.shell(install).finish().expect(0);
    assert_eq!(first_log(&sandbox, sweep(&sandbox, "--grid x=1 sh go.sh {x}")), "old\n");
    sandbox.write("src/kit.py", "print('newer')");
    sweep(&sandbox, "--keep-code --grid x=1,2 sh go.sh {x}").expect(1).says("kit.py from the project itself");
}

#[test]
fn a_finished_training_is_not_taken_for_a_points_own_but_an_evaluation_reads_it() {
    let sandbox = Sandbox::new();
    sandbox.write(".gitignore", "out\n");
    for step in [5, 10] {
        sandbox.write(&format!("out/checkpoint-{step}/state.json"), "old");
    }
    let load = "import glob; print([open(name).read() for name in sorted(glob.glob('out/*/state.json'))])";
    ["train.py", "evaluate.py"].iter().for_each(|script| drop(sandbox.write(script, load)));
    let cure = "--new-code --exclude 'out/checkpoint-*'";
    sweep(&sandbox, "--grid x=1 train.py {x}").expect(1).says(cure);
    assert_eq!(first_log(&sandbox, sweep(&sandbox, &format!("{cure} --grid x=1 train.py {{x}}"))), "[]\n");
    assert_eq!(first_log(&sandbox, sweep(&sandbox, "--grid x=1 evaluate.py {x}")), "['old', 'old']\n");
}

#[test]
fn a_resumed_point_loads_its_own_checkpoint_wherever_that_is_and_not_anothers() {
    let sandbox = Sandbox::new();
    sandbox.write("train.py", &format!("{TRAIN}sys.exit(os.environ['RUNYARD_ATTEMPT'] == '0')"));
    sandbox.shell("mkdir ../scratch; ln -s ../scratch out").finish().expect(0);
    for path in ["out/{x}/last.pt", "own/last.pt"] {
        let line = format!("--grid x=7 train.py {path} {path} {{x}}");
        sweep(&sandbox, &line).expect(1);
        assert!(first_log(&sandbox, sweep(&sandbox, &line)).ends_with("7\n"));
    }
    let finished = sweep(&sandbox, "--restarts 1 --grid x=1,2 train.py out/last.pt out/last.pt {x}");
    let status = finished.expect(1).says("another point has written").json();
    assert_eq!(sandbox.run(&["logs", status["points"][1]["id"].as_str().unwrap()]).stdout, "");
}

#[test]
fn a_point_that_is_ended_at_its_save_is_not_resumed_from_what_it_made_of_the_old_checkpoint() {
    let sandbox = Sandbox::new();
    sandbox.write("train.py", TRAIN);
    sandbox.write("model.pt", "trial");
    sandbox.write("settings.yaml", "start: model.pt");
    sandbox
        .write("go.sh", "set -e; test ! -e best.pt; python3 train.py model.pt best.pt $1; echo $1 >model.pt");
    sweep(&sandbox, "--grid x=1 sh go.sh {x}").expect(1).says("this point would resume from");
    let log = first_log(&sandbox, sweep(&sandbox, "--new-code --exclude model.pt --grid x=1 sh go.sh {x}"));
    assert!(log.ends_with("afresh\n"), "{log}");
}

#[test]
fn a_point_reads_no_edit_through_an_absolute_path_but_may_add_to_what_points_write_there() {
    let sandbox = Sandbox::new();
    sandbox.write("values.json", "1\n");
    sandbox.write("table.csv", "x\n");
    sandbox.write("go.sh", r#"cat "$2/values.json" "$2/table.csv" && echo $1 >>"$2/table.csv""#);
    sweep(&sandbox, r#"--grid x=1,2 sh go.sh {x} "$PWD""#).expect(0);
    assert_eq!(sandbox.read("table.csv"), "x\n1\n2\n");
    sandbox.write("values.json", "2\n");
    let wider = sweep(&sandbox, r#"--keep-code --grid x=1,2,3 sh go.sh {x} "$PWD""#);
    wider.expect(1).says("values.json has changed since the sweep was submitted");
}

#[test]
fn no_point_resumes_another_training_wherever_its_checkpoint_is() {
    let sandbox = Sandbox::new();
    sandbox.write("train.py", TRAIN);
    sandbox.write("go.sh", r#"python3 train.py "$1/ckpt.pt" "$1/ckpt.pt" $2"#);
    ["old/ckpt.pt", "../scratch/ckpt.pt"].iter().for_each(|trial| drop(sandbox.write(trial, "trial")));
    sandbox.shell(r#"ln -s "$(realpath ../scratch)" linked"#).finish().expect(0);
    for folder in [r#""$PWD/old""#, "linked", r#""$(realpath ../scratch)""#] {
        sweep(&sandbox, &format!("--grid x=1 sh go.sh {folder} {{x}}"))
            .expect(1)
            .says("an earlier training has written");
    }
    assert_eq!(sandbox.read("old/ckpt.pt") + &sandbox.read("linked/ckpt.pt"), "trialtrial");
    let outside = r#"sh go.sh "$(realpath ..)/fresh"#;
    sweep(&sandbox, &format!(r#"--grid x=1,2 {outside}" {{x}}"#)).expect(1).says("another point has written");
    let apart = format!(r#"--grid x=1,2 {outside}{{x}}" {{x}}"#);
    sweep(&sandbox, &apart).expect(0);
    sandbox.run(&["rm", "last"]).expect(0);
    sweep(&sandbox, &apart).expect(1).says("an earlier training has written");
}

#[test]
#[ignore = "needs Slurm"]
fn a_run_does_not_resume_a_trial_that_was_made_without_runyard() {
    let target = crate::slurm::target();
    target.sandbox.write(".gitignore", "out\n");
    target.sandbox.write("train.py", TRAIN);
    target.sandbox.write("go.sh", "python3 train.py out/net.pth out/net.pth new");
    target.sandbox.write("out/net.pth", "trial");
    target
        .start(&["sh", "go.sh"])
        .finish()
        .expect(128 + nix::libc::SIGIO)
        .says("this run would resume from out/net.pth");
    for (flag, start) in [("--exclude", "afresh"), ("--include", "trial")] {
        assert_eq!(target.start(&[flag, "out/net.pth", "sh", "go.sh"]).finish().id(), start);
    }
}

#[test]
fn an_input_that_runyard_wrote_or_that_lies_behind_a_link_is_compared_too() {
    let sandbox = Sandbox::new();
    sandbox.write("go.sh", "cat start.out data/part");
    sandbox.write("../store/part", "1");
    let make = |text: &str| {
        drop(sandbox.shell(&format!(r#""$RUNYARD" run echo {text} >start.out"#)).finish().expect(0))
    };
    make("a");
    sandbox.shell(r#"ln -s "$(realpath ../store)" data"#).finish().expect(0);
    sweep(&sandbox, "--grid x=1 sh go.sh {x}").expect(0);
    make("b");
    sweep(&sandbox, "--grid x=1 sh go.sh {x}").expect(2).says("start.out");
    make("a");
    sandbox.write("../store/part", "22");
    sweep(&sandbox, "--grid x=1 sh go.sh {x}").expect(2).says("data");
}

#[test]
fn a_point_that_has_run_two_versions_shows_both_wherever_it_saved() {
    for flags in ["", "--in-place"] {
        let sandbox = Sandbox::new();
        let job = format!(r#"{flags} --grid x=1 sh go.sh "$(realpath ..)/progress" {{x}}"#);
        sandbox.write("go.sh", r#"echo half >"$1"; exit 1"#);
        let old = sweep(&sandbox, &job).expect(1).json()["points"][0]["code"].take();
        sandbox.write("go.sh", r#"cat "$1""#);
        let new = sweep(&sandbox, &format!("--new-code {job}")).expect(0).json()["points"][0]["code"].take();
        let table = sandbox.run(&["status", "last"]).stdout;
        assert!(table.contains(&format!("{}+{}", old.as_str().unwrap(), new.as_str().unwrap())), "{table}");
    }
}

#[test]
fn a_point_may_remove_its_old_checkpoints_and_start_from_a_folder_that_is_named() {
    let sandbox = Sandbox::new();
    sandbox.write("out/teacher/model.safetensors", "weights");
    sandbox.write(
        "train.py",
        "import os, shutil, sys
open(sys.argv[2] + '/model.safetensors').read()
own = sys.argv[3] + '/checkpoint-4'
if os.path.exists(own): shutil.rmtree(own)
else: os.makedirs(own); open(own + '/model.pt', 'w').close(); sys.exit(1)",
    );
    let job = r#"--grid x=1 train.py --init out/teacher "$(realpath ..)/scratch{x}""#;
    sweep(&sandbox, job).expect(1);
    sandbox.write("edit.py", "");
    sweep(&sandbox, &format!("--new-code {job}")).expect(0);
}

#[test]
fn only_an_option_gives_a_folder_to_start_from_and_each_point_has_its_own() {
    let sandbox = Sandbox::new();
    ["a/ckpt.pt", "b/ckpt.pt"].iter().for_each(|trial| drop(sandbox.write(trial, "trial")));
    sandbox.write("train.py", "import sys; open(sys.argv[-1].split('=')[-1] + '/ckpt.pt').read()");
    for words in ["configs/init.yaml {x}", "--finite {x}"] {
        sweep(&sandbox, &format!("--grid x=a train.py {words}")).expect(1).says("would resume from");
    }
    for words in ["--init-from {x}", "model.pretrained={x}"] {
        sweep(&sandbox, &format!("--grid x=a,b train.py {words}")).expect(0);
    }
}

#[test]
fn a_training_script_that_is_told_only_to_evaluate_loads_the_checkpoint() {
    let sandbox = Sandbox::new();
    sandbox.write(".gitignore", "out\n");
    sandbox.write("out/ckpt.pt", "trained");
    sandbox
        .write("train.py", "import os; os.makedirs('out', exist_ok=True); print(open('out/ckpt.pt').read())");
    let finished = sweep(&sandbox, "--grid only=True,False train.py --init_from=resume --eval_only={only}");
    let status = finished.expect(1).says("would resume from").json();
    assert_eq!(column(&status, "/state"), serde_json::json!(["succeeded", "failed"]));
}

#[test]
fn a_checkpoint_outside_that_a_script_or_a_variable_names_is_read_and_not_saved_over() {
    for is_in_script in [true, false] {
        let mut sandbox = Sandbox::new();
        let trial = sandbox.write("../scratch1/ckpt.pt", "trial").canonicalize().unwrap();
        let start = trial.display().to_string();
        let first_line = if is_in_script { format!("START={start}") } else { String::new() };
        if !is_in_script {
            sandbox.set("START", &start);
        }
        sandbox.write("train.py", TRAIN);
        sandbox.write("go.sh", &format!("{first_line}\npython3 train.py $START ${{2:-$START}} $1"));
        assert_eq!(first_log(&sandbox, sweep(&sandbox, "--grid x=1 sh go.sh {x} ckpt.pt")), "trial\n");
        sweep(&sandbox, "--grid x=1 sh go.sh {x}").expect(1).says("an earlier training has written");
        assert_eq!(std::fs::read_to_string(trial).unwrap(), "trial");
    }
}

#[test]
fn a_training_does_not_finish_on_a_model_outside_that_another_has_saved() {
    for name in ["best.pt", "model.pt", "model.safetensors"] {
        let mut sandbox = Sandbox::new();
        let base = sandbox.write("../scratch/base/model.safetensors", "").canonicalize().unwrap();
        let scratch = base.ancestors().nth(2).unwrap();
        sandbox.set("SCRATCH", scratch.to_str().unwrap());
        let load = format!(
            "import os, sys\ntop = os.environ['SCRATCH']\nopen(top + '/base/model.safetensors')\npath = top + '/{name}'\n"
        );
        sandbox.write("main.py", "import loop");
        sandbox.write(
            "loop.py",
            &format!("{load}def save_model(): open(path, 'w').write(sys.argv[1])\nopen(path) if os.path.exists(path) else save_model()"),
        );
        sandbox.write("evaluate.py", &format!("{load}print(open(path).read())"));
        sweep(&sandbox, "--grid x=1,2 main.py {x}").expect(1).says("another point has written");
        sweep(&sandbox, "--grid x=1,3 main.py {x}").expect(1).says("an earlier training has written");
        assert_eq!(first_log(&sandbox, sweep(&sandbox, "--grid x=1 evaluate.py {x}")), "1\n");
        sweep(&sandbox, &format!(r#"--grid x=4 main.py {{x}} "$SCRATCH/{name}""#)).expect(0);
    }
}

#[test]
fn points_may_take_turns_with_a_checkpoint_that_each_removes() {
    let sandbox = Sandbox::new();
    sweep(&sandbox, r#"--grid x=1,2 sh -c 'echo {x} >"$0/best.pt" && rm "$0/best.pt"' "$(realpath ..)""#)
        .expect(0);
}

#[test]
fn points_do_not_save_their_models_to_one_path() {
    for name in ["model.safetensors", "final_model.pt", "pytorch_model.bin", "model.joblib"] {
        let sandbox = Sandbox::new();
        let job = format!(
            r#"--grid x=1,2 sh -c 'cat "$0/{name}"; echo {{x}} >"$0/new" && mv "$0/new" "$0/{name}"' "$(realpath ..)""#
        );
        sweep(&sandbox, &job).expect(1).says("another point has written");
        assert_eq!(sandbox.read(&format!("../{name}")), "1\n");
    }
}

#[test]
fn a_new_file_in_an_ignored_folder_of_data_is_an_edit() {
    let sandbox = Sandbox::new();
    sandbox.write(".gitignore", "shards\n");
    sandbox.write("go.sh", "cat shards/*");
    sandbox.write("shards/a", "1");
    sweep(&sandbox, "--grid x=1 sh go.sh {x}").expect(0);
    sweep(&sandbox, "--grid x=1 sh go.sh {x}").expect(0).says("1 already succeeded");
    sandbox.write("shards/b", "5");
    sweep(&sandbox, "--grid x=1,2 sh go.sh {x}").expect(2).says("shards/b");
}

#[test]
fn an_edit_of_code_that_has_no_copy_ends_later_points_and_is_refused() {
    for edited in ["../lib/mine.py", "../settings/a.yaml", ".env"] {
        let mut sandbox = Sandbox::new();
        let module = sandbox.write("../lib/mine.py", "").canonicalize().unwrap();
        sandbox.write("../settings/a.yaml", "");
        sandbox.write(".env", "");
        sandbox.set("PYTHONPATH", module.parent().unwrap().to_str().unwrap());
        let script = "import mine, os, sys, time\nopen(sys.argv[1]), open('.env')\nprint('ready')\n\
            while not os.path.exists(os.path.dirname(mine.__file__) + '/go'): time.sleep(0.05)";
        sandbox.write("train.py", script);
        let job = r#"--grid x=1,2 train.py "$(realpath ../settings/a.yaml)" {x}"#;
        sweep(&sandbox, &format!("--detach {job}")).expect(0);
        let first = sandbox.status("last")["points"][0]["id"].as_str().unwrap().to_owned();
        sandbox.wait_for_log(&first, "ready", 1);
        sandbox.write(edited, "# edited");
        let edited = edited.trim_start_matches("../");
        sandbox.write("../lib/go", "");
        sandbox
            .run(&["wait", "last"])
            .expect(1)
            .says(&format!("{edited} has changed since the sweep was submitted"));
        sweep(&sandbox, job).expect(2).says(edited);
    }
}

#[test]
fn a_folder_outside_is_compared_but_for_what_points_write_there() {
    let sandbox = Sandbox::new();
    ["../corpus/part", "../store/notes"].iter().for_each(|file| drop(sandbox.write(file, "1")));
    sandbox.write("go.sh", r#"cat "$1/part" >"$2/$3""#);
    let job = r#"--grid x=1 sh go.sh "$(realpath ../corpus)" "$(realpath ../store)" {x}"#;
    sweep(&sandbox, job).expect(0);
    sweep(&sandbox, job).expect(0).says("1 already succeeded");
    sandbox.write("../store/notes", "22");
    sweep(&sandbox, job).expect(2).says("store\n");
    sweep(&sandbox, &format!("--rerun {job}")).expect(0);
    sweep(&sandbox, job).expect(0).says("1 already succeeded");
    sandbox.write("../corpus/part", "22");
    sweep(&sandbox, job).expect(2).says("corpus\n");
}

#[test]
fn an_edit_while_points_run_is_not_taken_for_their_output() {
    for (edit, named, status) in [
        ("true", "", 0),
        ("echo 2 >../corpus/part", "corpus\n", 1),
        ("rm ../corpus/other", "corpus\n", 0),
        ("echo 1 >new.json", "new.json\n", 0),
    ] {
        let sandbox = Sandbox::new();
        for file in ["../corpus/part", "../corpus/other", "../corpus/log"] {
            sandbox.write(file, "1");
        }
        // Each point adds to a file there, makes one, and reads those that all have made.
        let script = r#"set -e; cd "$1"; cat part; echo $2 >>log; mkdir -p made; echo >made/$2; cat log made/*
            echo ready; until test -e ../go; do sleep 0.05; done"#;
        sandbox.write("go.sh", script);
        let job = r#"--grid x=1,2 sh go.sh "$(realpath ../corpus)" {x}"#;
        sweep(&sandbox, &format!("--detach {job}")).expect(0);
        sandbox.wait_for_log(sandbox.status("last")["points"][0]["id"].as_str().unwrap(), "ready", 1);
        sandbox.shell(&format!("{edit}; touch ../go")).finish().expect(0);
        sandbox.run(&["wait", "last"]).expect(status);
        sweep(&sandbox, job).expect(if named.is_empty() { 0 } else { 2 }).says(named);
    }
}

#[test]
fn an_ignored_folder_that_no_script_mentions_is_compared_if_points_have_read_in_it() {
    for files in [2, 2_100] {
        let sandbox = Sandbox::new();
        sandbox.write(".gitignore", "shards\nunread\n");
        for folder in ["shards", "unread"] {
            let first = sandbox.write(&format!("{folder}/0"), "1");
            (1..files).for_each(|n| std::fs::hard_link(&first, first.with_file_name(n.to_string())).unwrap());
        }
        sandbox.write("place.txt", "shards");
        sandbox.write("go.sh", "cat $(cat place.txt)/1");
        let again = |flags: &str| sweep(&sandbox, &format!("{flags} sh go.sh {{x}}"));
        again("--grid x=1").expect(0);
        sandbox.write("unread/new", "1");
        again("--grid x=1").expect(0).says("1 already succeeded");
        sandbox.write("shards/new", "1");
        again("--grid x=1,2").expect(2).says(":\n  shards\n");
        again("--new-code --grid x=1,2").expect(0).says("different versions");
        again("--grid x=1,2").expect(0).says("2 already succeeded");
    }
}

#[test]
fn a_file_that_a_snapshot_cannot_name_is_not_left_out_unasked() {
    let sandbox = Sandbox::new();
    sandbox.shell(r"mkdir texts; echo >texts/$(printf 'caf\351')").finish().expect(0);
    sweep(&sandbox, "--grid x=1 echo {x}").expect(2).says("is not UTF-8");
    sweep(&sandbox, "--exclude 'caf*' --grid x=1 echo {x}").expect(0);
}

#[test]
fn data_outside_that_only_a_script_names_is_compared_as_far_as_points_have_read_it() {
    let sandbox = Sandbox::new();
    let store = sandbox.write("../store/table", "1").parent().unwrap().canonicalize().unwrap();
    ["../store/shards/a", "../store/count"].iter().for_each(|file| drop(sandbox.write(file, "1")));
    sandbox.write(
        "go.sh",
        &format!("cd {}; cat table shards/* count; echo 2 >count; : >shards/.lock", store.display()),
    );
    let again = |flags: &str| sweep(&sandbox, &format!("{flags} --grid x=1 sh go.sh {{x}}"));
    for (edited, named) in [("table", "store/table\n"), ("shards/b", "store/shards\n")] {
        again("--rerun").expect(0);
        sandbox.write("../store/unread", edited);
        again("").expect(0).says("1 already succeeded");
        sandbox.write(&format!("../store/{edited}"), "2");
        again("").expect(2).says(named);
    }
}

#[test]
fn points_do_not_read_two_versions_of_a_file_unless_they_wrote_it() {
    let sandbox = Sandbox::new();
    let store = sandbox.write("../store/table", "1").parent().unwrap().canonicalize().unwrap();
    sandbox.write("../store/count", "1");
    let script =
        "cat count table; echo $1 >>count; echo ready; until test -e go; do sleep 0.05; done; cat table";
    sandbox.write("go.sh", &format!("cd {}; {script}", store.display()));
    sweep(&sandbox, "--detach --grid x=1,2 sh go.sh {x}").expect(0);
    sandbox.wait_for_log(sandbox.status("last")["points"][0]["id"].as_str().unwrap(), "ready", 1);
    ["../store/table", "../store/go"].iter().for_each(|file| drop(sandbox.write(file, "2")));
    let status = sandbox.run(&["wait", "last", "--json"]).expect(1).json();
    assert_eq!(column(&status, "/state"), serde_json::json!(["succeeded", "failed"]));
    assert!(
        status["points"][1]["cause"]["message"].as_str().unwrap().contains("table has changed"),
        "{status}"
    );
}

#[test]
fn what_points_found_outside_is_compared_however_they_came_to_it() {
    let sandbox = Sandbox::new();
    let store = sandbox.write("../store/table", "1").parent().unwrap().canonicalize().unwrap();
    for file in ["../store/v1/a", "../store/v2/a", "../store/cache/a", "../store/results", "access.log"] {
        sandbox.write(file, "1");
    }
    std::os::unix::fs::symlink("v1", store.join("current")).unwrap();
    let store = store.display();
    let script = format!(
        "cat *.log; cd {store}; cat current/a cache/a - <>table; test -e made || echo 1 >made; cat made
        echo $1$1 1<>results; test -e {store}/more.txt; true"
    );
    sandbox.write("go.sh", &script);
    let again = |flags: &str| sweep(&sandbox, &format!("{flags} --grid x=1,2 sh go.sh {{x}}"));
    again("").expect(0);
    sandbox.shell("cd ../store; ln -sfn v1 current; echo 2 >results; touch cache/b").finish().expect(0);
    again("").expect(0).says("2 already succeeded");
    sandbox.shell("ln -sfn v2 ../store/current").finish().expect(0);
    let edited = ["../store/table", "../store/cache/a", "../store/made", "../store/more.txt", "access.log"];
    edited.iter().for_each(|file| drop(sandbox.write(file, "22")));
    let refusal = again("").expect(2).stderr.clone();
    for file in edited.into_iter().chain(["store/current"]) {
        assert!(refusal.contains(&format!("{}\n", file.trim_start_matches("../"))), "{file}: {refusal}");
    }
    let wider = |flags: &str| sweep(&sandbox, &format!("{flags} --grid x=1,2,3 sh go.sh {{x}}"));
    wider("--new-code").expect(0).says("different versions");
}

#[test]
fn points_do_not_list_other_shards_or_follow_a_link_elsewhere_unless_they_made_the_change() {
    for (edit, status) in
        [("touch notes.md", 0), ("touch v1/c.txt", 1), ("rm v1/b.txt", 1), ("ln -sfn v2 now", 1)]
    {
        let sandbox = Sandbox::new();
        let store = sandbox.write("../store/notes", "").parent().unwrap().canonicalize().unwrap();
        for file in ["v1/a.txt", "v1/b.txt", "v1/0.own", "v2/a.txt", "v2/0.own"] {
            sandbox.write(&format!("../store/{file}"), "1");
        }
        std::os::unix::fs::symlink("v1", store.join("now")).unwrap();
        let script =
            "cat now/*.txt now/*.own; echo >now/$1.own; echo ready; until test -e go; do sleep 0.05; done";
        sandbox.write("go.sh", &format!("cd {}; {script}", store.display()));
        sweep(&sandbox, "--detach --grid x=1,2 sh go.sh {x}").expect(0);
        sandbox.wait_for_log(sandbox.status("last")["points"][0]["id"].as_str().unwrap(), "ready", 1);
        sandbox.shell(&format!("cd ../store; {edit}; touch go")).finish().expect(0);
        sandbox.run(&["wait", "last"]).expect(status);
    }
}

#[test]
fn opening_a_file_for_update_is_no_write_and_a_listed_cache_is_data() {
    let database = "import sqlite3\nbase = sqlite3.connect('t.db', isolation_level=None)\nbase.execute('select * from t')";
    let insert = "python3 -c \"import sqlite3; sqlite3.connect('t.db', isolation_level=None).execute('insert into t values (1)')\"";
    for (opening, edit, is_edit) in [
        ("os.open('t.bin', os.O_RDWR)", "echo 2 >t.bin", true),
        ("open('t.bin', 'r+').write(sys.argv[1])", "true", false),
        (database, insert, true),
        (&format!("{database}\nbase.execute('insert into t values (2)')"), "true", false),
        ("[open('cache/' + it).read() for it in os.listdir('cache')]", "touch cache/b.txt", true),
    ] {
        let sandbox = Sandbox::new();
        let store = sandbox.write("../store/t.bin", "1").parent().unwrap().canonicalize().unwrap();
        sandbox.write("../store/cache/a.txt", "1");
        let create = insert.replace("insert into t values (1)", "create table t (x)");
        sandbox.shell(&format!("cd ../store; {create}")).finish().expect(0);
        let wait = "print('ready', flush=True)\nwhile not os.path.exists('go'): time.sleep(0.05)";
        sandbox.write("go.py", &format!("import os, sys, time\nos.chdir({store:?})\n{opening}\n{wait}"));
        sweep(&sandbox, "--detach --grid x=1,2 go.py {x}").expect(0);
        sandbox.wait_for_log(sandbox.status("last")["points"][0]["id"].as_str().unwrap(), "ready", 1);
        sandbox.shell(&format!("cd ../store; {edit}; touch go")).finish().expect(0);
        sandbox.run(&["wait", "last"]).expect(is_edit.into());
        sweep(&sandbox, "--grid x=1,2 go.py {x}").expect(if is_edit { 2 } else { 0 });
    }
}

#[test]
fn a_folder_and_a_name_in_a_script_name_a_checkpoint_that_it_only_loads() {
    for (rest, status) in [("open(path)", 0), ("if os.path.exists(path): open(path)", 1)] {
        let sandbox = Sandbox::new();
        let store = sandbox.write("../store/encoder_best.pt", "").parent().unwrap().canonicalize().unwrap();
        let script =
            format!("import os\nTOP = {store:?}\npath = os.path.join(TOP, 'encoder_best.pt')\n{rest}");
        sandbox.write("train.py", &script);
        sweep(&sandbox, "--grid x=1 train.py {x}").expect(status);
    }
}

#[test]
fn all_of_a_large_folder_is_compared_and_what_its_links_lead_to() {
    let sandbox = Sandbox::new();
    let first = sandbox.write("../data/0", "");
    (1..21_000).for_each(|n| std::fs::hard_link(&first, first.with_file_name(n.to_string())).unwrap());
    ["../data/z", "../shard"].iter().for_each(|file| drop(sandbox.write(file, "1")));
    std::os::unix::fs::symlink("../shard", first.with_file_name("link")).unwrap();
    let job = r#"--grid x=1 true "$(realpath ../data)" {x}"#;
    for edited in ["../data/z", "../shard"] {
        sweep(&sandbox, &format!("--rerun {job}")).expect(0);
        sweep(&sandbox, job).expect(0).says("1 already succeeded");
        sandbox.write(edited, "22");
        sweep(&sandbox, job).expect(2).says("data\n");
    }
}

#[test]
#[ignore = "needs Kubernetes"]
fn points_in_pods_do_not_share_a_checkpoint_on_a_claim() {
    let mut on_another = crate::kubernetes::without_claim();
    on_another.flags.extend(["-o", "claims=output:/shared"].map(String::from));
    for (target, top) in [(crate::kubernetes::target(), "/runyard/output"), (on_another, "/shared")] {
        let folder = format!("{top}/shared-{}-{}", std::process::id(), top.len());
        let script = format!(
            "set -e; mkdir -p {folder}; for own in $RUNYARD_OUTPUT_DIR {folder}; do echo {{x}} >$own/last.pt; cat $own/last.pt; done"
        );
        let finished = target.sweep(&["--json", "--grid", "x=1,2", "sh", "-c", &script]).finish();
        let states = column(&finished.expect(1).says("another point has written").json(), "/state");
        assert_eq!(states.as_array().unwrap().iter().filter(|state| *state == "succeeded").count(), 1);
    }
}

#[test]
#[ignore = "needs Docker"]
fn points_in_containers_do_not_share_a_checkpoint_on_a_mount() {
    let target = crate::docker::target();
    let scratch = target.sandbox.write("../scratch/notes", "").parent().unwrap().canonicalize().unwrap();
    let mount = format!("--mount={}:/scratch", scratch.display());
    let job = [&*mount, "--max-parallel=1", "--grid=x=1,2", "sh", "-c", "echo {x} >/scratch/last.pt"];
    target.sweep(&job).finish().expect(1).says("another point has written");
    assert_eq!(target.sandbox.read("../scratch/last.pt"), "1\n");

    let job = [&*mount, "--grid=x=1", "sh", "-c", "cat /scratch/notes", "{x}"];
    target.sweep(&job).finish().expect(0);
    target.sweep(&job).finish().expect(0).says("1 already succeeded");
    target.sandbox.write("../scratch/notes", "edited");
    target.sweep(&job).finish().expect(2).says("scratch/notes");
}

#[test]
fn a_number_in_a_folders_name_does_not_choose_its_checkpoints() {
    let sandbox = Sandbox::new();
    sandbox.write("train.py", TRAIN);
    sandbox.write("go.sh", "python3 train.py $1/ckpt.pt $1/ckpt.pt $2");
    sandbox.write("exp1/checkpoints/ckpt.pt", "trial");
    let job = |rest: &str| sweep(&sandbox, &format!("--grid x=1 {rest} {{x}}"));
    job("sh go.sh exp1/checkpoints").expect(1).says("would resume from");
    job("train.py exp1/checkpoints/ckpt.pt exp1/checkpoints/ckpt.pt").expect(1).says("would resume from");
    job("train.py exp1/checkpoints/ckpt.pt exp2/checkpoints/ckpt.pt").expect(0);
}

#[test]
fn an_edit_that_is_still_in_sqlites_log_counts_also_where_points_add_their_results() {
    let adding = "base.execute('insert into results values (1)')";
    for (path, rest) in [("../store/t.db", ""), ("t.db", ""), ("../store/t.db", adding)] {
        let sandbox = Sandbox::new();
        sandbox.write("../store/empty", "");
        sandbox.write(".gitignore", "t.db*");
        let whole =
            if path == "t.db" { path.into() } else { sandbox.dir.parent().unwrap().join("store/t.db") };
        let open = format!("import sqlite3, time\nbase = sqlite3.connect({whole:?}, isolation_level=None)\n");
        let in_python = |code: &str| {
            crate::harness::Running::start(sandbox.program("python3").args(["-uc", &format!("{open}{code}")]))
        };
        let create = "base.executescript('pragma journal_mode=wal; create table t (x); create table results (x)')\nbase.close()";
        in_python(create).finish().expect(0);
        sandbox.write("go.py", &format!("{open}base.execute('select * from t')\n{rest}\nbase.close()"));
        sweep(&sandbox, "--grid x=1,2 go.py {x}").expect(0);
        sweep(&sandbox, "--grid x=1,2 go.py {x}").expect(0).says("2 already succeeded");
        let notebook =
            in_python("base.execute('insert into t values (1)')\nprint('ready')\ntime.sleep(1000)");
        notebook.wait_for("ready", 1);
        sweep(&sandbox, "--grid x=1,2,3 go.py {x}").expect(2).says("t.db");
    }
}
