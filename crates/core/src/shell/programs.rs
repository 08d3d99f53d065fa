//! The programs that read an argument, or their input, as code.

use super::{MARK, OUTPUT, VARIABLE, is_name};

/// What a command does with its words, which are counted from its first.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Use {
    /// The script of `sh -c`.
    Script { at: usize, shell: usize },
    /// Code in another language.
    Code { at: usize },
    /// The rest are joined and given to a shell, as by `ssh`.
    Line { from: usize },
    /// It names a file of code.
    File { at: usize },
    /// Code comes from stdin.
    Stdin,
}

const SHELLS: &[&str] = &["sh", "bash", "rbash", "dash", "ash", "ksh", "mksh", "zsh", "yash"];
/// They run the command that follows, with the variables that they have.
const WRAPPERS: &[&str] = &[
    "env", "timeout", "nice", "ionice", "nohup", "stdbuf", "time", "taskset", "numactl", "setsid", "chrt",
    "busybox", "srun", "uv", "poetry", "pixi", "run",
];
const OTHER_WRAPPERS: &[&str] = &["sudo", "doas", "xargs", "flock", "exec", "command", "builtin"];
/// A program's name among their arguments is only text.
const NO_LAUNCHERS: &[&str] = &["echo", "printf", "grep", "pgrep", "pkill", "which", "type"];
/// They give the words that follow to a shell.
const REMOTE_SHELLS: &[&str] = &["ssh", "rsh", "pdsh", "clush", "runuser"];
/// The same, but ordinary words too, so they count only where a program's name stands.
const LINE_TAKERS: &[&str] = &["su", "sg", "watch", "parallel", "script", "tmux", "screen", "at", "batch"];

struct Language {
    /// Without a version's number.
    names: &'static [&'static str],
    /// Short options that code follows.
    code: &'static str,
    /// Short options that another value follows.
    valued: &'static str,
    /// Without such an option, the first operand is code and not a file.
    has_code_operand: bool,
}

const fn language(names: &'static [&'static str], code: &'static str, valued: &'static str) -> Language {
    Language { names, code, valued, has_code_operand: false }
}

const LANGUAGES: &[Language] = &[
    language(&["python", "pypy", "ipython"], "c", "WX"),
    language(&["fish", "csh", "tcsh", "duckdb", "psql"], "c", ""),
    language(&["nu", "xonsh", "elvish", "expect"], "c", ""),
    language(&["mysql", "mariadb", "gnuplot", "octave"], "e", ""),
    language(&["perl"], "eE", "IMmi"),
    language(&["ruby", "lua", "Rscript", "R"], "e", "Irl"),
    language(&["julia"], "eE", "tpJL"),
    language(&["node", "nodejs", "bun"], "ep", "r"),
    language(&["php"], "r", "dc"),
    Language { has_code_operand: true, ..language(&["awk", "gawk", "mawk", "nawk"], "e", "vF") },
    Language { has_code_operand: true, ..language(&["sed"], "e", "il") },
];
const CODE_OPTIONS: &[&str] = &["--eval", "--print", "--command", "--expression", "--source"];

fn base_name(word: &str) -> &str {
    word.rsplit('/').next().unwrap_or(word)
}

/// An option, its value, or a variable for `env`.
fn is_setting(word: &str) -> bool {
    word.starts_with(|c: char| c == '-' || c.is_ascii_digit())
        || word.chars().all(|c| c.is_ascii_uppercase())
        || word.split_once('=').is_some_and(|(name, _)| is_name(name))
}

/// Whether the last of these words is a wrapper or one of its arguments, so that a program's name may follow.
fn is_wrapping(words: &[&str]) -> bool {
    let is_wrapper = |word| WRAPPERS.contains(&base_name(word)) || OTHER_WRAPPERS.contains(&base_name(word));
    match words {
        [.., before, last] => {
            is_wrapper(last) || is_setting(last) || before.starts_with('-') || *before == "flock"
        }
        [only] => is_wrapper(only),
        [] => true,
    }
}

/// Whether a program behind these words is sure to get the variables of the first.
pub(super) fn keeps_variables(wrappers: &[&str]) -> bool {
    let changes_them = |word: &&str| word.starts_with("--export") || word.starts_with("RUNYARD_");
    let after_env = wrappers.iter().skip_while(|word| base_name(word) != "env");
    wrappers.iter().all(|word| WRAPPERS.contains(&base_name(word)) || is_setting(word))
        && !wrappers.iter().any(changes_them)
        && !after_env.take(2).any(|word| word.starts_with('-'))
}

/// Any program may run the words that follow it, so a shell or an interpreter is looked for at each of them.
pub(super) fn uses(words: &[&str]) -> Vec<Use> {
    let mut uses = Vec::new();
    if words.first().is_some_and(|first| NO_LAUNCHERS.contains(&base_name(first))) {
        return uses;
    }
    let mut is_program = true;
    for (at, word) in words.iter().enumerate() {
        is_program &= at == 0 || is_wrapping(&words[..at]);
        let (name, rest) = (base_name(word), &words[at + 1..]);
        let options = || rest.iter().take_while(|word| is_setting(word));
        let has = |letters: &[char], long: &[&str]| {
            options().any(|word| match word.strip_prefix('-') {
                Some(name) if name.starts_with('-') => long.iter().any(|long| word.starts_with(long)),
                other => other.is_some_and(|cluster| cluster.contains(letters)),
            })
        };
        let unversioned = name.trim_end_matches(|c: char| c.is_ascii_digit() || ".-".contains(c));
        let language = LANGUAGES.iter().find(|language| language.names.contains(&unversioned));
        let takes_line = match name {
            "env" => has(&['S'], &["--split-string"]),
            "sudo" => rest.iter().any(|word| ["-s", "-i", "--shell", "--login"].contains(word)),
            "flock" => rest.iter().take(4).any(|word| ["-c", "--command"].contains(word)),
            "sbatch" => rest.iter().any(|word| word.starts_with("--wrap")),
            _ => REMOTE_SHELLS.contains(&name) || (is_program && LINE_TAKERS.contains(&name)),
        };
        if takes_line {
            uses.extend([Use::Line { from: at + 1 }, Use::Stdin]);
            break;
        } else if SHELLS.contains(&unversioned) {
            uses.push(of_shell(words, at));
        } else if let Some(language) = language.filter(|it| is_program || !it.has_code_operand) {
            language.find_code(words, at, &mut uses);
        } else if name == "xargs" && !has(&['0'], &["--null"]) {
            // It acts on quotes and spaces.
            uses.push(Use::Stdin);
        } else if is_program && name.contains([MARK, VARIABLE, OUTPUT]) && rest.len() > 1 {
            // Such as `$PYTHON -c` or `$SHELL -ec`.
            let is_c = rest[0].starts_with('-') && !rest[0].starts_with("--") && rest[0].ends_with('c');
            uses.extend(is_c.then_some(Use::Code { at: at + 2 }));
        }
    }
    // What xargs reads may land in that code.
    if words.iter().any(|word| base_name(word) == "xargs") && !uses.is_empty() {
        uses.push(Use::Stdin);
    }
    uses
}

fn of_shell(words: &[&str], shell: usize) -> Use {
    let (mut at, mut letters) = (shell + 1, String::new());
    while let Some(option) = words.get(at).filter(|word| word.starts_with(['-', '+'])) {
        at += 1;
        match *option {
            "-" | "--" => break,
            "--rcfile" | "--init-file" => at += 1,
            long if long.starts_with("--") => {}
            cluster => {
                at += cluster.matches(['o', 'O']).count();
                letters += cluster;
            }
        }
    }
    match words.get(at) {
        Some(_) if letters.contains('c') => Use::Script { at, shell },
        Some(_) if !letters.contains('s') => file(words, at),
        _ => Use::Stdin,
    }
}

pub(super) fn file(words: &[&str], at: usize) -> Use {
    match words.get(at) {
        Some(path) if !["-", "/dev/stdin", "/dev/fd/0"].contains(path) => Use::File { at },
        _ => Use::Stdin,
    }
}

impl Language {
    fn find_code(&self, words: &[&str], program: usize, uses: &mut Vec<Use>) {
        let (mut at, mut has_code) = (program + 1, false);
        while let Some(option) = words.get(at).filter(|word| word.starts_with('-') && word.len() > 1) {
            // Whether the option takes code, and whether its value is the next word.
            let (is_code, is_apart) = if option.starts_with("--") {
                let is_code = CODE_OPTIONS.contains(&option.split('=').next().unwrap_or(option));
                (is_code, is_code && !option.contains('='))
            } else {
                let has_own_file = if self.has_code_operand { 'f' } else { 'm' };
                let acts = |c: char| self.code.contains(c) || self.valued.contains(c) || c == has_own_file;
                match option.char_indices().find(|(_, c)| acts(*c)) {
                    Some((_, c)) if c == has_own_file && !self.valued.contains(c) => return,
                    Some((place, c)) => {
                        let is_code = self.code.contains(c);
                        let follows = words.get(at + 1).is_some_and(|next| is_code || !next.starts_with('-'));
                        // The suffix of `-i` is never a word of its own.
                        (is_code, follows && place + 1 == option.len() && c != 'i')
                    }
                    None => (false, false),
                }
            };
            at += usize::from(is_apart);
            if is_code && at < words.len() {
                uses.push(Use::Code { at });
                has_code = true;
                // After `-c`, options are the code's own.
                if self.code == "c" {
                    return;
                }
            }
            at += 1;
        }
        match (has_code, self.has_code_operand) {
            (true, _) => {}
            (false, true) => uses.extend((at < words.len()).then_some(Use::Code { at })),
            (false, false) => uses.push(file(words, at)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn code_is_found_behind_options_and_wrappers() {
        for (line, expected) in [
            ("timeout 5 /bin/bash -euo pipefail -lc x y", &[Use::Script { at: 6, shell: 2 }][..]),
            ("bash script.sh -c x", &[Use::File { at: 1 }]),
            ("bash -s x", &[Use::Stdin]),
            ("zsh-5.9 -c x", &[Use::Script { at: 2, shell: 0 }]),
            ("gcc -c x", &[]),
            ("python3.12 -W ignore -uc x -c y", &[Use::Code { at: 4 }]),
            ("python -u train.py -c x", &[Use::File { at: 2 }]),
            ("python -m train -c x", &[]),
            ("perl -i -pe x -e y file", &[Use::Code { at: 3 }, Use::Code { at: 5 }]),
            ("awk -v a=b x file", &[Use::Code { at: 3 }]),
            ("sed -i x file", &[Use::Code { at: 2 }]),
            ("sed -f x file", &[]),
            ("echo python x", &[]),
            ("timeout 5 train --mode watch x", &[]),
            ("sudo -u me watch x", &[Use::Line { from: 4 }, Use::Stdin]),
            ("nice ssh host x", &[Use::Line { from: 2 }, Use::Stdin]),
        ] {
            assert_eq!(uses(&Vec::from_iter(line.split(' '))), expected, "{line}");
        }
    }
}
