//! Turns a component and its arguments into an application.

use std::path::Path;
use std::process::Command;

use runyard_compat::torchx::{App, BUILT_INS, Evaluated, TorchxConfig};
use runyard_core::Invalid;
use runyard_record::read_json;

use crate::Result;
use crate::cli::print;

/// What `evaluate.py` exits with where it cannot import TorchX.
const NO_TORCHX: i32 = 3;

/// None if only its help was asked for, and has been printed.
pub fn evaluate(name: &str, arguments: &[String], config: &TorchxConfig) -> Result<Option<App>> {
    let without_torchx = match BUILT_INS.iter().find(|built_in| built_in.name == name) {
        Some(built_in) => match built_in.evaluate(arguments, config, &|name| std::env::var(name).ok())? {
            Evaluated::App(app) => return Ok(Some(app)),
            Evaluated::Help(help) => return Ok(print::out(&help).map(|()| None)?),
            Evaluated::NeedsTorchx(invalid) => invalid,
        },
        None if name.contains(':') => {
            Invalid::new(format!("{name} is written against TorchX, which python3 on PATH cannot import"))
                .help("activate the environment that has it, or `pip install torchx`")
        }
        None => Invalid::unknown("component", name, BUILT_INS.map(|built_in| built_in.name)),
    };
    let (folder, mut python) = (tempfile::tempdir()?, Command::new("python3"));
    let file = folder.path().join("app.json");
    // Whatever the component prints must not be taken for the handle.
    python
        .args(["-c", include_str!("evaluate.py")])
        .arg(&file)
        .arg(name)
        .args(arguments)
        .stdout(std::io::stderr());
    match python.status().map(|status| status.code()) {
        Ok(Some(0)) if file.exists() => read(&file).map(Some),
        Ok(Some(0)) => Ok(None),
        Ok(Some(NO_TORCHX)) | Err(_) => Err(without_torchx.into()),
        Ok(_) => {
            let said = std::fs::read_to_string(&file).unwrap_or_else(|_| "it has said why above".to_owned());
            Err(Invalid::new(format!("TorchX cannot evaluate {name}: {said}"))
                .help(format!("see `runyard torchx run {name} --help`"))
                .into())
        }
    }
}

pub fn read<T: serde::de::DeserializeOwned>(file: &Path) -> Result<T> {
    let invalid = |error: std::io::Error| {
        let problem = error.to_string().rsplit("is damaged: ").next().unwrap_or_default().to_owned();
        Invalid::new(format!("the AppDef cannot be read: {problem}"))
            .help("give each field its declared type; args and env hold only text")
    };
    Ok(read_json(file).map_err(invalid)?)
}
