//! The variables of a login shell. ssh starts a command without the profile, where clusters put Slurm on PATH.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::ffi::OsStrExt;
use std::process::{Command, Stdio};

use crate::message::READY;

const BINARY: &str = "RUNYARD_SERVER";

pub(super) type Variables = BTreeMap<OsString, OsString>;

/// This process's own, if the shell gives none.
pub(super) fn variables() -> Variables {
    of_login_shell()
        .ok()
        .filter(|variables| !variables.is_empty())
        .unwrap_or_else(|| std::env::vars_os().collect())
}

/// csh takes `-l` only as its one argument, so the command goes on stdin.
fn of_login_shell() -> io::Result<Variables> {
    let mut shell = Command::new(std::env::var_os("SHELL").unwrap_or_else(|| "/bin/sh".into()));
    shell.arg("-l").env(BINARY, std::env::current_exe()?);
    let mut shell = shell.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
    let (Some(mut stdin), Some(stdout)) = (shell.stdin.take(), shell.stdout.take()) else {
        return Ok(Variables::new());
    };
    writeln!(stdin, r#"exec "${BINARY}" remote --environment"#)?;
    drop(stdin);
    // What the profile has started may hold the pipe open, so the list has an end of its own.
    let parts = BufReader::new(stdout).split(0).map_while(Result::ok);
    let listed =
        parts.skip_while(|part| part != READY.as_bytes()).skip(1).take_while(|part| !part.is_empty());
    let variable = |part: Vec<u8>| {
        let sign = memchr::memchr(b'=', &part)?;
        Some((OsStr::from_bytes(&part[..sign]).to_owned(), OsStr::from_bytes(&part[sign + 1..]).to_owned()))
    };
    let variables = listed.filter_map(variable).filter(|(name, _)| name != BINARY).collect();
    shell.wait().map(|_| variables)
}

pub fn print_environment() -> io::Result<()> {
    let mut text = format!("\0{READY}\0").into_bytes();
    for (name, value) in std::env::vars_os() {
        text.extend([name.as_bytes(), b"=", value.as_bytes(), b"\0"].concat());
    }
    text.push(0);
    io::stdout().write_all(&text).and_then(|()| io::stdout().flush())
}
