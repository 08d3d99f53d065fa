//! What `runyard ditask` looks at on this machine, before anything starts.

use std::collections::BTreeSet;
use std::io;
use std::net::TcpListener;
use std::path::Path;
use std::process::{self, Stdio};

use runyard_compat::ditask::Layout;
use runyard_core::cause::exit;
use runyard_core::job::Command;
use runyard_core::{Invalid, Job};
use runyard_host::program;

const ENTRY_CHECK: &str =
    include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/../../python/runyard/ditask/_entry.py"));

/// Unless workers have the `same_python` and files as this process, they may find a module that is not here.
pub(super) fn entry_points(layout: &Layout, job: &Job, same_python: bool) -> Result<(), Invalid> {
    let module = Command::Words(vec!["-m".to_owned()]);
    let python = program::resolve(&module, Path::new("."), runyard_host::variable(&[&job.env], "PATH"));
    for (package, module, function) in
        BTreeSet::from_iter(layout.nodes.iter().map(|node| (&node.package, &node.module, &node.function)))
    {
        if !package.exists() && (same_python || package.is_relative()) {
            return Err(Invalid::new(format!("there is no package at {}", package.display()))
                .help("give --package a folder or a zip file"));
        }
        // Whatever else goes wrong with this Python, a worker says it better.
        let Ok(python) = &python else { continue };
        let mut check = process::Command::new(&python.path);
        check
            .args(["-c", ENTRY_CHECK])
            .arg(package)
            .args([module, function])
            .args(same_python.then_some("strict"));
        if let Ok(output) = check.envs(&job.env).stdin(Stdio::null()).output()
            && output.status.code() == Some(exit::BAD_INPUT.into())
        {
            return Err(Invalid::new(String::from_utf8_lossy(&output.stdout).trim()));
        }
    }
    Ok(())
}

pub(super) fn ports(layout: &Layout) -> Result<(), Invalid> {
    let listens = layout.nodes.iter().flat_map(|node| &node.workers).filter_map(|it| it.listen.as_deref());
    for (host, port) in listens.filter_map(|address| address.strip_prefix("tcp://")?.rsplit_once(':')) {
        let host = match host {
            "" => "127.0.0.1",
            "*" => "0.0.0.0",
            host => host,
        };
        TcpListener::bind(format!("{host}:{port}")).map_err(|error| match error.kind() {
            io::ErrorKind::AddrInUse => Invalid::new(format!("port {port} is taken on {host}"))
                .help("choose others with --ports; each worker takes one"),
            _ => Invalid::new(format!("cannot listen on {host}:{port}: {error}"))
                .help("give --address an address of this machine, and --ports ones that you may use"),
        })?;
    }
    Ok(())
}
