//! The mappers give what python3's `re.sub` gives, and refuse what it refuses.

use std::io::{Seek, Write};

use runyard_core::Site;
use runyard_core::site::PathMap;

const PYTHON: &str = r#"
import json, re, sys, warnings
warnings.simplefilter("ignore")
def sub(pattern, replacement, paths):
    try:
        return [re.sub(pattern, replacement, path) for path in paths]
    except (re.error, IndexError):
        return None
cases, paths = json.loads(sys.stdin.buffer.read())
print(json.dumps([sub(*case, paths) for case in cases]))
"#;

const PATHS: [&str; 8] = [
    "/old/speech/a.wav",
    "/old/old/aa/ab",
    "/checkpoint/Ada_1/x{2}[a]&~-",
    "/données/re\u{301}sume\u{301} ½/ß",
    "abxd",
    r"C:\a<b> #c",
    "/",
    "a",
];

const WRITTEN: &[(&str, &str)] = &[
    (r"^/old/(\w+)", r"/datasets/\1"),
    (r"^/old/(?P<set>[^/]+)/(.*)\.wav$", r"/\g<set>/\g<2>0.flac\g<0>"),
    (r"(?P<a>\w)(?P=a)|(o)ld/\2", r"<\1|\2>"),
    (r"(a)?(?(1)b|x)", "$1 ${a} $$"),
    (r"\w+", r"[\g<0>]"),
    (r"(?a)\w+\b", "w"),
    (r"\b", "|"),
    (r"\B", "|"),
    (r"[\W\d]", "_"),
    (r"(?i)^/CHECKPOINT/[a-z]+", "/fsx"),
    (r"(?i:ADA)_", ""),
    (r"(?<=/)old(?!/s)", "new"),
    (r"(?x) / old  [ #]? # a comment", "!"),
    (r"\A/|v\Z|(?#note)", "-"),
    (r"x{2}|x{|a{,1}b|{a}", "-"),
    (r"[[a]]|[]&&~~]|[a\-z]|[+--]", "-"),
    (r"\<b\>|\x2f|\u00df|\055|[\43\b]|\\", r"\\\n\101\-\0"),
    ("x*", "-"),
    ("|a", "-"),
    (".*?", "-"),
    ("(.*)", r"/mnt\1"),
    ("", "-"),
    (r"\e", ""),
    (r"\p{L}", ""),
    ("(?<name>a)", ""),
    ("(a", ""),
    ("a)", ""),
    ("[a", ""),
    ("[z-a]", ""),
    (r"[\w-z]", ""),
    ("*a", ""),
    (r"\1", ""),
    ("(?P<a>a)(?P<a>b)", ""),
    ("a", r"\1"),
    ("(a)", r"\10"),
    ("(a)", r"\g<b>"),
    ("(a)", r"\g<1"),
    ("a", r"\d"),
    ("a", "\\"),
];

fn random_pattern(random: &mut fastrand::Rng, depth: u8) -> String {
    let atoms = ["/", "a", "old", ".", r"\.", r"\w", r"\d", r"\S", "[^/]", "[a-f]", "é"];
    let part = |_| match random.u8(..10) {
        0 => random.choice(["^", "$", "(?=/)", "(?<!a)"]).unwrap().to_owned(),
        1 | 2 if depth > 0 => format!("({})", random_pattern(random, depth - 1)),
        3 if depth > 0 => format!("(?:{}|{})?", random_pattern(random, 0), random_pattern(random, 0)),
        _ => [random.choice(atoms), random.choice(["", "", "", "*", "+", "?", "+?", "*?", "{1,2}"])]
            .map(Option::unwrap)
            .concat(),
    };
    (0..=depth).map(part).collect()
}

#[test]
fn mappers_agree_with_python() {
    let mut random = fastrand::Rng::with_seed(4);
    let mut cases: Vec<(String, &str)> = WRITTEN.iter().map(|(from, to)| (from.to_string(), *to)).collect();
    cases.extend((0..200).map(|_| (format!("(){}", random_pattern(&mut random, 2)), r"<\g<0>\1>")));

    let mut input = tempfile::tempfile().unwrap();
    input.write_all(&serde_json::to_vec(&(&cases, PATHS)).unwrap()).and_then(|()| input.rewind()).unwrap();
    let python = std::process::Command::new("python3").args(["-c", PYTHON]).stdin(input).output().unwrap();
    assert!(python.status.success(), "{}", String::from_utf8_lossy(&python.stderr));
    let expected: Vec<Option<Vec<String>>> = serde_json::from_slice(&python.stdout).unwrap();
    assert_eq!(expected.len(), cases.len());

    let mut differences = Vec::new();
    for ((pattern, replacement), theirs) in cases.into_iter().zip(expected) {
        let mut site = Site::default();
        site.dataset_mappers.insert(pattern.clone(), replacement.to_owned());
        let map = PathMap::new(&site, |_| true).ok();
        let ours = map.map(|map| PATHS.map(|path| map.path(path).unwrap().into_owned()).to_vec());
        if ours != theirs {
            differences.push(format!("{pattern} -> {replacement}\n  ours   {ours:?}\n  Python {theirs:?}"));
        }
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}
