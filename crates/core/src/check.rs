//! The rules for single values, wherever a job, a site or a runtime has them.

use crate::job::{Command, Env, Resources};
use crate::{At, Invalid, limits};

pub(crate) fn name(name: &str) -> Result<(), Invalid> {
    if name.trim().is_empty() || name.contains('\0') || name.chars().count() > limits::NAME_CHARS {
        return Err(Invalid::new("this cannot be a name")
            .help(format!("use 1 to {} characters, and no NUL", limits::NAME_CHARS)));
    }
    Ok(())
}

pub(crate) fn secrets(names: &[String]) -> Result<(), Invalid> {
    let Some(name) = names.iter().find(|name| name.is_empty() || name.contains(['=', '\0'])) else {
        return Ok(());
    };
    // What follows the `=` is the secret itself.
    let name = name.split('=').next().unwrap_or_default();
    Err(Invalid::new("a secret is given by its variable's name alone")
        .help(format!("export {name} in your shell, and write `{name}`")))
}

pub(crate) fn setup(lines: &[String]) -> Result<(), Invalid> {
    // Each line has some shell around it.
    if lines.iter().map(|line| line.len() + 16).sum::<usize>() > limits::SETUP_BYTES {
        return Err(Invalid::new("the setup lines pass the limit of 24 KiB")
            .help("put them in a file, and write `. ./setup.sh`"));
    }
    lines.iter().try_for_each(|line| argument(line))
}

pub(crate) fn env(env: &Env) -> Result<(), Invalid> {
    env.iter().try_for_each(|(name, value)| variable(name, value).at(name).at("env"))
}

pub(crate) fn variable(name: &str, value: &str) -> Result<(), Invalid> {
    if name.is_empty() || name.contains(['=', ':', '\0']) || name.contains(char::is_whitespace) {
        // To YAML, `{A:1}` is a key with no value.
        return Err(Invalid::new(format!("`{name}` cannot name a variable"))
            .help("write it as NAME: value, with a space after the colon"));
    }
    argument(&format!("{name}={value}"))
}

fn argument(text: &str) -> Result<(), Invalid> {
    let advice = "put the value in a file, and pass its path";
    if text.contains('\0') {
        return Err(Invalid::new("Linux cannot pass a NUL character to a program").help(advice));
    }
    if text.len() > limits::ARGUMENT_BYTES {
        return Err(Invalid::new("an argument or variable passes Linux's limit of 128 KiB").help(advice));
    }
    Ok(())
}

pub(crate) fn unnamed(resources: &Resources) -> Result<(), Invalid> {
    if let Some(name) = &resources.name {
        return Err(Invalid::new(format!("there is no site to say what the resources `{name}` are"))
            .help("apply one to the job first")
            .at("resources"));
    }
    Ok(())
}

pub(crate) fn command(command: &Command, env: &Env) -> Result<(), Invalid> {
    let words = command.texts();
    if words.first().is_none_or(|program| program.trim().is_empty()) {
        return Err(Invalid::new("the command is empty").help("name a program, like `command: [train.py]`"));
    }
    if words == ["-m"] {
        return Err(Invalid::new("-m needs a module").help("name one, like `-m package.train`"));
    }
    words.iter().try_for_each(|word| argument(word))?;
    let variables = env.iter().map(|(name, value)| name.len() + value.len());
    if words.iter().map(String::len).chain(variables).sum::<usize>() > limits::COMMAND_BYTES {
        return Err(Invalid::new("the arguments and variables together pass the limit of 1 MiB")
            .help("put long values in files, and pass their paths"));
    }
    Ok(())
}
