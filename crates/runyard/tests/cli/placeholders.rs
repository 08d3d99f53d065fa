//! Placeholders' values on their way through the whole product. `runyard-core` tries many more commands.

use serde_json::json;

use crate::harness::Sandbox;

#[test]
fn a_grids_value_is_text_to_a_shell_and_no_placeholder() {
    let mut sandbox = Sandbox::new();
    let out = sandbox.dir.join("out");
    sandbox.set("OUT", out.to_str().unwrap());
    let script = r#"printf '%s|' {p} "$RUNYARD_GRID_P" "$1" >>"$OUT""#;
    sandbox.run(&["sweep", "--grid", "p=$(echo RAN) {run_id}", "sh", "-c", script, "sh", "{p}"]).expect(0);
    assert_eq!(sandbox.read("out"), "$(echo RAN) {run_id}|".repeat(3));
    sandbox
        .run(&["sweep", "--grid", "p=1,it's", "python3", "-c", "print('{p}')"])
        .expect(2)
        .says("os.environ[\"RUNYARD_GRID_P\"]");
}

#[test]
fn an_output_folder_with_a_space_is_one_path() {
    let mut sandbox = Sandbox::new();
    sandbox.write("my/kept", "yes");
    let home = sandbox.dir.join("my {} home");
    sandbox.set("RUNYARD_HOME", home.to_str().unwrap());
    let script = "test -d {output_dir}/tmp && rm -rf {output_dir}/tmp";
    let setup = ["--setup", "mkdir {output_dir}/tmp"];
    sandbox.run(&[&["run"], &setup[..], &["sh", "-c", script]].concat()).expect(0);
    sandbox
        .run(&[&["map", "--range", "1-1"], &setup[..], &["test", "-d", "{output_dir}/tmp"]].concat())
        .expect(0);
    sandbox.run(&["run", "env", "-i", "sh", "-c", script]).expect(2).says("$RUNYARD_OUTPUT_DIR");
    assert_eq!(sandbox.read("my/kept"), "yes");
}

#[test]
fn items_that_would_be_code_are_refused_before_any_task_starts() {
    let sandbox = Sandbox::new();
    let nested = ["map", "--lines", "items", "sh", "-c", r#"bash -c "echo {}""#];
    sandbox.write("items", "plain.wav\n$(touch RAN)\n");
    sandbox.run(&nested).expect(2).says("$RUNYARD_ITEM");
    let later = json!({"tasks": {
        "list": {"command": "true"},
        "each": {"command": "eval echo {}", "lines": "items", "after": "list"},
    }});
    sandbox.write("job.json", &later.to_string());
    sandbox.run(&["run", "-f", "job.json"]).expect(2).says("not known yet");
    assert!(sandbox.has_no_runs());
    sandbox.write("items", "plain.wav\n");
    assert_eq!(sandbox.run(&nested).expect(0).stdout, "[map/0] plain.wav\n");
    let document = ["map", "--range", "7-7", "sh", "-c", "cat <<EOF\nshard-{}.bin\nEOF"];
    assert_eq!(sandbox.run(&document).expect(0).stdout, "[map/7] shard-7.bin\n");
}

#[test]
fn a_list_of_commands_is_run_and_a_files_name_never_is() {
    let sandbox = Sandbox::new();
    sandbox.write("commands", "echo $((1 + 1))\n");
    assert_eq!(
        sandbox.run(&["map", "--lines", "commands", "sh", "-c", "{}"]).expect(0).stdout,
        "[map/0] 2\n"
    );
    sandbox.write("$(touch RAN).sh", "");
    sandbox.run(&["map", "--glob", "*.sh", "sh", "-c", "{}"]).expect(2).says("$RUNYARD_ITEM");
}

#[test]
fn the_largest_batch_reaches_a_shell() {
    let sandbox = Sandbox::new();
    sandbox.write("items", &String::from_iter((0..10_000).map(|number| format!("a b/{number:099}\n"))));
    for source in [["--range", "1-10000"], ["--lines", "items"]] {
        let script = r"/usr/bin/printf '%s\n' {} | wc -l";
        let counted =
            sandbox.run(&[&["map", "--batch", "10000"], &source[..], &["sh", "-c", script]].concat());
        assert!(counted.expect(0).stdout.ends_with("] 10000\n"));
    }
}

#[test]
fn a_torchx_macro_is_not_pasted_into_a_script_that_would_split_it() {
    let sandbox = Sandbox::new();
    sandbox.write("my project/.keep", "");
    let run =
        r#"cd 'my project' && "$RUNYARD" torchx run -s local_cwd utils.python -c 'print("${img_root}")'"#;
    sandbox.shell(run).finish().expect(2).says("IMG_ROOT");
}
