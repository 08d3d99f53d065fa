//! A placeholder's value arrives as text, or the job is refused: random commands and values, run by real shells.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::Stdio;

use fastrand::Rng;
use runyard_core::job::Command;
use runyard_core::plan::Placement;
use runyard_core::template::ItemCommand;
use runyard_core::{Invalid, Job, Plan};
use runyard_seeds::{are_usual, seeds};
use serde_json::{Value, json};

/// Each prints `<VALUE>` and a newline, with the placeholder at `@`. These must take any value.
const TEXT: &[&str] = &[
    r"printf '<%s>\n' @",
    r#"printf '%s\n' "<@>""#,
    r"printf '%s\n' '<@>'",
    r#"x=@; printf '<%s>\n' "$x""#,
    r#"export X=@; printf '<%s>\n' "$X""#,
    r#"printf '<%s>\n' "$unset@""#,
    r"printf '<%s>\n' $unset@",
    r"printf '<%s>\n' @</dev/null",
    r#"for x in @; do printf '<%s>\n' "$x"; done"#,
    r#"printf '%s\n' "$(printf '<%s>' @)""#,
    r#"printf '%s\n' "`printf '<%s>' "@"`""#,
    r#"printf '%s\n' "$(case a in a) printf '<%s>' @;; esac)""#,
    r#"case @ in "@") printf '<%s>\n' @;; esac"#,
    r#"sh -c 'printf "<%s>\n" "$1"' sh @"#,
    "cat <<EOF\n<@>\nEOF",
    "cat <<-EOF\n\t<@>\n\tEOF",
    "cat <<A >/dev/null; cat <<B\nit's \"\nA\n$(printf '<%s>' @)\nB",
    "# it's @\nprintf '<%s>\\n' \\\n@",
    "sh -s x@ <<'EOF'\nprintf '<%s>\\n' \"${1#x}\"\nEOF",
];
/// These may refuse a value, but not a number.
const CODE: &[&str] = &[
    r#"bash -c "printf '<%s>\n' @""#,
    r#"env A=b sh -ec 'printf "<%s>\n" "@"'"#,
    r#"eval "printf '<%s>\n' @""#,
    r#"eval "$(echo echo "'<@>'")""#,
    r#"x=@; eval "printf '<%s>\n' $x""#,
    r#"g() { eval "printf '<%s>\n' $1"; }; g @"#,
    r#"printf '%s\n' @ | while read -r x; do eval "printf '<%s>\n' $x"; done"#,
    r#"(trap 'printf "<%s>\n" @' EXIT)"#,
    r#"echo 'echo "<@>"' | sh"#,
    r#"echo 'echo "<@>"' >made.sh; . ./made.sh"#,
    r#"echo x@ | xargs -IZ sh -c 'y=Z; printf "<%s>\n" "${y#x}"'"#,
    r#"$SHELL -c 'printf "<%s>\n" @'"#,
    r#"printf '<%s>\n' "${unset:-@}""#,
    r#"printf '%s\n' "`printf \<%s\> @`""#,
    r#"awk 'BEGIN { print "<@>" }'"#,
    r"echo x | sed 's|x|<@>|'",
    "cat <<'EOF'\n<@>\nEOF",
    "sh <<EOF\nprintf '<%s>\\n' @\nEOF",
    "cat <<EOF | bash\nprintf '<%s>\\n' '@'\nEOF",
];
/// These print the value as a number.
const ARITHMETIC: &[&str] =
    &[r#"echo "<$((@ + 0))>""#, r#"echo "<$(( (0 - @) * -1 ))>""#, "cat <<E\n<$((@))>\nE"];
/// Each changes nothing about the commands at `%`.
const AROUND: &[&str] = &[
    "%",
    "(\n%\n)",
    "{\n%\n}",
    "if true; then\n%\nfi",
    "f() {\n%\n}; f",
    "case x in y|z) ;; (x)\n%\n;; esac",
    "out=$(\n%\n); printf '%s\\n' \"$out\"",
    ": \"it's\" '\"' \\' $((1 << 2)) ${#PWD} $# \"${unset:-a}\" a#b # ) \" `\n%",
    // In `$(...)`, bash 5.2 loses the first `;` after a here-document.
    ": <<'X'\n$( ' \" `\nX\n:; :\n%",
];
const PIECES: &[&str] = &[
    "$(touch RAN)",
    "`touch RAN`",
    ";touch RAN;",
    "a[$(touch RAN)]",
    "\ntouch RAN\n",
    "\nEOF\n",
    "'",
    "\"",
    "\\",
    " ",
    "  ",
    "*",
    "$HOME",
    "$",
    "${",
    "#",
    "(",
    ")",
    "{",
    "}",
    "{}",
    "{{}}",
    "{p}",
    "{q}",
    "{run_id}",
    "{output_dir}",
    "~",
    "&",
    "|",
    ">RAN",
    "é",
    "\t",
    "EOF",
    "done",
    "a",
    "-n",
    "7",
    "010",
    "1e-3",
    "a=b,c",
];
const NUMBERS: &[&str] = &["7", "010", "-3", "2"];
/// With whether a value of any kind must get through.
const WRAPPERS: &[(&[&str], bool)] = &[
    (&["sh", "-c"], true),
    (&["bash", "-c"], true),
    (&["env", "A=b", "timeout", "60", "/bin/bash", "--norc", "-o", "pipefail", "-ec"], true),
    (&["nice", "sh", "-e", "-c", "--"], true),
    (&["env", "-i", "PATH=/usr/bin:/bin", "SHELL=/bin/sh", "sh", "-c"], false),
    (&["xargs", "bash", "-c"], false),
];

#[derive(Debug, Clone, Copy)]
enum Kind {
    Grid,
    Item,
    OutputDir,
    /// A grid's value, in a stage whose items are filled in later.
    GridInStage,
}

impl Kind {
    fn placeholder_and_variable(self) -> (&'static str, &'static str) {
        match self {
            Self::Grid | Self::GridInStage => ("{p}", "RUNYARD_GRID_P"),
            Self::Item => ("{}", "RUNYARD_ITEM"),
            Self::OutputDir => ("{output_dir}", "RUNYARD_OUTPUT_DIR"),
        }
    }
}

fn plan(job: Value, output_dir: &str) -> Result<Plan, Invalid> {
    let mut job: Job = serde_json::from_value(job).unwrap();
    if !job.grid.is_empty() {
        job = job.at(&job.points()?[0]);
    }
    Plan::new(&job, "id-1", Placement::new("/".as_ref(), output_dir.as_ref())?)
}

/// Executes the plan as an agent does, and returns what it prints.
fn execute(plan: &Plan, items: &[&[u8]], folder: &Path) -> Result<Vec<u8>, Invalid> {
    let (arguments, variables) = match (&plan.tasks, &plan.roles[0].command) {
        (Some(tasks), _) => {
            let filled = ItemCommand::of(&tasks.stages[0]).fill(items)?;
            (filled.arguments, filled.variables)
        }
        (None, Command::Shell(line)) => (["sh", "-c", line].map(Vec::from).into(), Vec::new()),
        (None, words) => (words.words().into_iter().map(Vec::from).collect(), Vec::new()),
    };
    let output = std::process::Command::new(OsStr::from_bytes(&arguments[0]))
        .args(arguments[1..].iter().map(|argument| OsStr::from_bytes(argument)))
        .envs(&plan.roles[0].env)
        .envs([("RUNYARD_OUTPUT_DIR", &*plan.placement.output_dir), ("SHELL", "/bin/sh")])
        .envs(variables.iter().map(|(name, value)| (name, OsStr::from_bytes(value))))
        .current_dir(folder)
        .stdin(Stdio::null())
        .output()
        .unwrap();
    Ok([output.stdout, output.stderr].concat())
}

fn run(kind: Kind, command: Value, value: &str, folder: &Path) -> Result<String, Invalid> {
    let (grid, stage) =
        (json!({"p": [value], "q": ["other"]}), json!({"command": command, "lines": "items"}));
    let (plan, item) = match kind {
        Kind::Grid => (plan(json!({"command": command, "grid": grid}), "/out"), ""),
        Kind::Item => (plan(json!({"tasks": {"map": stage}}), "/out"), value),
        Kind::OutputDir => (plan(json!({"command": command}), value), ""),
        Kind::GridInStage => (plan(json!({"tasks": {"map": stage}, "grid": grid}), "/out"), "item"),
    };
    Ok(String::from_utf8(execute(&plan?, &[item.as_bytes()], folder)?).unwrap())
}

fn pick<T: Copy>(random: &mut Rng, among: &[T]) -> T {
    among[random.usize(..among.len())]
}

#[test]
fn a_value_arrives_as_text_or_is_refused_with_its_variable() {
    let folder = tempfile::tempdir().unwrap();
    let cases = 1_500;
    let mut refused = 0;
    for seed in seeds(cases) {
        let random = &mut Rng::with_seed(seed);
        let kind = pick(random, &[Kind::Grid, Kind::Item, Kind::OutputDir, Kind::GridInStage]);
        let is_number = random.u8(..5) == 0;
        let value: String = match is_number {
            true => pick(random, NUMBERS).to_owned(),
            false => (0..random.usize(1..4)).map(|_| pick(random, PIECES)).collect(),
        };
        let (mut script, mut expected, mut must_run) = (String::new(), String::new(), true);
        for _ in 0..random.usize(1..3) {
            let forms = pick(random, &[TEXT, TEXT, TEXT, TEXT, CODE, CODE, ARITHMETIC]);
            let number = value.parse::<i64>().ok().filter(|_| forms == ARITHMETIC);
            expected += &format!("<{}>\n", number.map_or(value.clone(), |number| number.to_string()));
            must_run &= forms == TEXT;
            let around = |inner: String, random: &mut Rng| pick(random, AROUND).replacen('%', &inner, 1);
            let form = pick(random, forms).to_owned();
            script += &(around(around(form, random), random) + "\n");
        }
        let (placeholder, variable) = kind.placeholder_and_variable();
        let (script, (wrapper, keeps_variables)) = (script.replace('@', placeholder), pick(random, WRAPPERS));
        let is_line = random.u8(..5) == 0;
        let command = if is_line { json!(script) } else { json!([wrapper, &[&script]].concat()) };
        // A reference to a variable is the only way to keep these from joining what is next to them.
        let is_joined = script.contains("$unset{") || script.contains("}</dev");
        must_run = (must_run && (is_line || keeps_variables)) || (is_number && !is_joined);

        let case = format!("seed {seed}: {kind:?} {value:?} in {command}");
        match run(kind, command, &value, folder.path()) {
            Ok(printed) => assert_eq!(printed, expected, "{case}"),
            Err(refusal) => {
                assert!(!must_run && refusal.to_string().contains(variable), "{case}: {refusal}");
                refused += 1;
            }
        }
        assert!(!folder.path().join("RAN").exists(), "{case}");
    }
    assert!(!are_usual() || (cases / 5..cases * 2 / 3).contains(&refused), "{refused} were refused");
}

#[test]
fn other_code_takes_plain_values_and_refuses_the_rest() {
    let folder = tempfile::tempdir().unwrap();
    for command in [
        json!(["python3", "-uc", "print('{p}')"]),
        json!("python3 -c \"print('{p}')\""),
        json!("python3 - <<EOF\nprint('{p}')\nEOF"),
        json!(["sudo", "-u", "nobody", "sh", "-c", "echo {p}"]),
        json!(["ssh", "host", "echo", "{p}"]),
        json!(["docker", "run", "image", "sh", "-c", "echo {p}"]),
        json!(["sh", "-c", "eval echo $1", "sh", "{p}"]),
        json!(["bash", "-c", "[[ {p} -gt 1 ]]"]),
        json!(["bash", "-c", "a[{p}]=1"]),
        json!(["bash", "-c", "let x={p}"]),
        json!(["bash", "-c", "x={p}; echo $((x))"]),
        json!(["bash", "-c", "x={p}; echo ${PWD:x}"]),
        json!(["bash", "-c", "x={p}; [[ ${x} -gt 1 ]]"]),
        json!(["bash", "-c", "RANDOM={p}"]),
        json!(["bash", "-c", "declare -i x={p}"]),
        json!(["bash", "-c", "echo >&{p}"]),
        json!(["bash", "-c", "source <(echo echo {p})"]),
        json!(["bash", "-c", "sh <<< 'echo {p}'"]),
        json!(["bash", "-c", "echo $'{p}'"]),
        json!(["sh", "-c", "echo 'open {p}"]),
    ] {
        let planned = |value| plan(json!({"command": command, "grid": {"p": [value]}}), "/out");
        assert!(planned("12").unwrap().roles[0].command.to_string().contains("12"), "{command}");
        assert!(planned("a[$(b)]").unwrap_err().help.unwrap().contains("RUNYARD_GRID_P"), "{command}");
    }
    let printed = |command, value| run(Kind::Grid, command, value, folder.path()).unwrap();
    assert_eq!(printed(json!(["bash", "-c", "echo {1..{p}} $((10#{p}))"]), "3"), "1 2 3 3\n");
    assert_eq!(printed(json!(["sh", "-c", "{p}"]), "echo a; echo {run_id}"), "a\n{run_id}\n");
    assert_eq!(printed(json!(r#"x=b; echo a {p} | sed "s/a/$x/" | grep -v python"#), "it's"), "b it's\n");
    assert!(run(Kind::Grid, json!("cat <<'EOF'\n{p}\nEOF"), "EOF", folder.path()).is_err());
}

#[test]
fn setup_lines_and_health_checks_follow_the_same_rule() {
    let job = |line: &str| json!({"command": ["x"], "setup": [line], "health": line, "grid": {"p": ["a b"]}});
    let planned = plan(job("ls {p} {output_dir} {run_id}"), "/o d").unwrap();
    let expected = r#"ls "$RUNYARD_GRID_P" "$RUNYARD_OUTPUT_DIR" id-1"#;
    assert_eq!([&planned.setup[0], &planned.recovery.health.unwrap().to_string()], [expected; 2]);
    let evaluated = json!({"command": ["x"], "setup": ["eval ls {output_dir}"]});
    assert_eq!(plan(evaluated, "/o d").unwrap_err().field, ["setup"]);
}

#[test]
fn a_batch_repeats_each_argument_however_long_that_makes_the_script() {
    let folder = tempfile::tempdir().unwrap();
    let items = Vec::from_iter((0..10_000).map(|number| match number % 3 {
        0 => format!("plain/{number:090}").into_bytes(),
        _ => [format!("it's $(touch RAN) é {number:070}").as_bytes(), b"\xff"].concat(),
    }));
    let items = Vec::from_iter(items.iter().map(Vec::as_slice));
    let expected = Vec::from_iter(items.iter().flat_map(|item| [b"<", *item, b">\n"].concat()));
    let batch = |command: Value| {
        let job = json!({"tasks": {"map": {"command": command, "lines": "items", "batch": 10_000}}});
        execute(&plan(job, "/out")?, &items, folder.path())
    };
    for command in [
        json!(["printf", "%s\n", "<{}>"]),
        json!(["sh", "-c", r"/usr/bin/printf '%s\n' '<{}>'"]),
        json!(["bash", "-c", r#"for x in {}; do echo "<$x>"; done"#]),
        json!(r#"printf '%s\n' "$RUNYARD_ITEM" | LC_ALL=C sed 's/.*/<&>/'"#),
    ] {
        assert!(batch(command.clone()).unwrap() == expected, "{command}");
    }
    for command in
        [json!("x={}"), json!(["sh", "-c", "{}"]), json!(["python3", "-c", "f({})"]), json!(["own.sh"])]
    {
        assert!(batch(command).unwrap_err().to_string().contains("RUNYARD_ITEM"));
    }
}
