//! Starts a plugin for one request, and copes with whatever it does.

use std::fs::File;
use std::io::{self, Seek};
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, ExitStatus};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use runyard_backend::{Error, Reporter, Result};
use runyard_core::Invalid;
use runyard_core::units::Span;
use runyard_host::Environment;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::protocol::{Operation, PluginReply, VERSION};

const TIMEOUT_VARIABLE: &str = "RUNYARD_PLUGIN_TIMEOUT";
const TIMEOUT: Duration = Duration::from_secs(60);
const SUBMIT_TIMEOUT: Duration = Duration::from_secs(600);
/// From SIGTERM to SIGKILL.
const GRACE: Duration = Duration::from_secs(3);
const POLL: Duration = Duration::from_millis(2);
const MAX_OUTPUT_MIB: u64 = 16;
const STDERR_SHOWN: u64 = 2 << 10;
const GARBAGE_SHOWN: usize = 200;

/// One run of a plugin. Its streams are nameless files: a child that it leaves running would hold a pipe open.
pub(super) struct PluginCall<'a> {
    plugin: &'a Path,
    operation: String,
    stdout: File,
    stderr: File,
}

impl<'a> PluginCall<'a> {
    /// Fails unless the plugin gives a proper reply, which may be a refusal.
    pub fn make(
        plugin: &'a Path,
        environment: &Environment,
        operation: &Operation<'_>,
        reporter: &dyn Reporter,
    ) -> Result<(Self, PluginReply)> {
        let mut request = serde_json::to_value(operation).map_err(io::Error::from)?;
        request["protocol"] = VERSION.into();
        let mut stdin = scratch_file(environment)?;
        io::Write::write_all(&mut stdin, format!("{request}\n").as_bytes())?;
        stdin.rewind()?;

        let name = request["operation"].as_str().unwrap_or_default().to_owned();
        let call = Self {
            plugin,
            operation: name,
            stdout: scratch_file(environment)?,
            stderr: scratch_file(environment)?,
        };
        let timeout = timeout_for(operation, environment)?;
        let mut command = environment.command(plugin);
        // In a group of its own, Ctrl-C reaches the client alone, which may need the plugin in order to cancel.
        command
            .stdin(stdin)
            .stdout(call.stdout.try_clone()?)
            .stderr(call.stderr.try_clone()?)
            .process_group(0);
        // The request holds variables, and a plugin may print them.
        tracing::debug!(plugin = %plugin.display(), operation = call.operation, "calling a plugin");
        let began = Instant::now();
        let mut child = command.spawn().map_err(|error| {
            call.fault(
                &format!("could not be started ({error})"),
                "check that its #! line names a program that exists",
            )
        })?;
        let status = call.wait(&mut child, timeout, reporter).inspect_err(|_| stop(&mut child))?;
        tracing::debug!(%status, took = ?began.elapsed(), "the plugin has ended");
        let reply = call.reply(status)?;
        reply.warnings.iter().for_each(|warning| reporter.warn(warning));
        Ok((call, reply))
    }

    fn wait(&self, child: &mut Child, timeout: Duration, reporter: &dyn Reporter) -> Result<ExitStatus> {
        let began = Instant::now();
        loop {
            if self.stdout.metadata()?.len() + self.stderr.metadata()?.len() > MAX_OUTPUT_MIB << 20 {
                return Err(self.broken(&format!("printed more than {MAX_OUTPUT_MIB} MiB")));
            }
            if let Some(status) = child.try_wait()? {
                return Ok(status);
            }
            reporter.check_interrupted()?;
            if began.elapsed() > timeout {
                let help = format!("if it is only slow, set {TIMEOUT_VARIABLE} to a longer time");
                return Err(self.fault(&format!("gave no reply within {}", Span(timeout)), &help));
            }
            std::thread::sleep(POLL.max(began.elapsed() / 50).min(50 * POLL));
        }
    }

    fn reply(&self, status: ExitStatus) -> Result<PluginReply> {
        let text = tail(&self.stdout, MAX_OUTPUT_MIB << 20);
        let value: Value = serde_json::from_str(&text).unwrap_or_default();
        match value["protocol"].as_u64() {
            Some(VERSION) if status.success() || value["error"].is_object() => self.parse(value),
            Some(theirs) if theirs != VERSION => Err(self.fault(
                &format!("spoke protocol {theirs}, and this runyard speaks {VERSION}"),
                if theirs > VERSION { "upgrade runyard" } else { "upgrade the plugin" },
            )),
            _ if !status.success() => Err(self.broken(&format!("failed ({status})"))),
            _ => {
                let start: String = text.trim().chars().take(GARBAGE_SHOWN).collect();
                Err(self
                    .broken(&format!("printed {start:?}, which is not one JSON object with a `protocol`")))
            }
        }
    }

    pub fn parse<T: DeserializeOwned>(&self, value: Value) -> Result<T> {
        serde_json::from_value(value).map_err(|error| self.broken(&format!("gave a wrong reply: {error}")))
    }

    fn broken(&self, what: &str) -> Error {
        self.fault(what, "mend the plugin, or take it off PATH; `-b NAME` chooses another backend")
    }

    fn fault(&self, what: &str, help: &str) -> Error {
        let stderr: String =
            tail(&self.stderr, STDERR_SHOWN).lines().map(|line| format!("\n  | {line}")).collect();
        let (plugin, operation) = (self.plugin.display(), &self.operation);
        Error::backend_with_help(format!("the plugin {plugin}, asked to {operation}, {what}{stderr}"), help)
    }
}

fn timeout_for(operation: &Operation<'_>, environment: &Environment) -> Result<Duration> {
    match environment.non_empty(TIMEOUT_VARIABLE).map(str::parse::<Span>) {
        Some(Ok(span)) => Ok(span.0),
        Some(Err(help)) => {
            Err(Invalid::new(format!("{TIMEOUT_VARIABLE} is not a duration")).help(help).into())
        }
        None if matches!(operation, Operation::Submit(_)) => Ok(SUBMIT_TIMEOUT),
        None => Ok(TIMEOUT),
    }
}

fn scratch_file(environment: &Environment) -> Result<File> {
    tempfile::tempfile_in(environment.temp_dir()).map_err(|error| {
        Error::backend_with_help(
            format!("cannot make a file for a plugin's messages: {error}"),
            "set TMPDIR to a folder that you can write to",
        )
    })
}

fn tail(file: &File, most: u64) -> String {
    let length = file.metadata().map_or(0, |metadata| metadata.len());
    let mut bytes = vec![0; length.min(most) as usize];
    let read = file.read_exact_at(&mut bytes, length.saturating_sub(most));
    read.map(|()| String::from_utf8_lossy(&bytes).into_owned()).unwrap_or_default()
}

/// Ends the plugin and its process group.
fn stop(child: &mut Child) {
    tracing::debug!("stopping the plugin");
    let (group, deadline) = (Pid::from_raw(child.id() as i32), Instant::now() + GRACE);
    let _ = killpg(group, Signal::SIGTERM);
    while matches!(child.try_wait(), Ok(None)) && Instant::now() < deadline {
        std::thread::sleep(POLL);
    }
    let _ = killpg(group, Signal::SIGKILL);
    let _ = child.wait();
}
