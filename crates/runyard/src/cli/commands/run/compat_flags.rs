//! The options of `run`, among another tool's flags.

use std::path::PathBuf;

use clap::{CommandFactory, FromArgMatches, Parser};
use runyard_core::Job;

use super::Args;
use crate::cli::{Context, print};
use crate::{Client, Result, Submission};

/// The other tool has its own way to say these.
const LEFT_OUT: [&str; 6] = ["words", "module", "file", "shape", "runtime", "call"];

#[derive(Parser)]
#[command(mut_args = |arg| if LEFT_OUT.contains(&arg.get_id().as_str()) { arg.hide(true) } else { arg })]
#[group(skip)]
pub struct CompatFlags {
    /// Print the equivalent job file, and start nothing
    #[arg(long)]
    pub print_job: bool,

    /// For the Python package: an AppDef and its scheduler's options, in place of a component
    #[arg(long, value_name = "FILE", hide = true)]
    pub app: Option<PathBuf>,

    #[command(flatten)]
    pub run: Args,
}

/// How the other tool's command is described in `--help`.
pub struct Help {
    pub usage: &'static str,
    pub about: &'static str,
    /// For `-b`.
    pub backend: &'static str,
    pub example: &'static str,
}

impl CompatFlags {
    /// For each of these options, whether it takes a value.
    pub fn flags() -> impl Fn(&str) -> Option<bool> {
        let mut command = Self::command();
        command.build();
        move |typed| {
            let is_named = |arg: &&clap::Arg| {
                arg.get_long().is_some_and(|long| Some(long) == typed.strip_prefix("--"))
                    || arg.get_short().is_some_and(|short| typed == format!("-{short}"))
            };
            let found = command
                .get_arguments()
                .filter(|arg| !LEFT_OUT.contains(&arg.get_id().as_str()))
                .find(is_named);
            found.map(|arg| arg.get_action().takes_values())
        }
    }

    /// Exits as clap does, on `--help` or a bad value.
    pub fn of(words: &[String], help: &Help) -> Self {
        let command = Self::command().override_usage(help.usage).about(help.about).after_help(help.example);
        let command = command.mut_arg("backend", |arg| arg.help(help.backend));
        let words = ["runyard"].into_iter().chain(words.iter().map(String::as_str)).chain(["program"]);
        let mut own =
            Self::from_arg_matches(&command.get_matches_from(words)).unwrap_or_else(|error| error.exit());
        own.run.words.clear();
        own
    }

    pub fn backend(&self) -> Option<&str> {
        self.run.backend.as_deref()
    }

    pub fn has_image(&self) -> bool {
        self.run.settings.image.is_some()
    }

    /// Where the job goes, unless `-b` has said.
    pub fn destination(&mut self, backend: &str, context: &Context) -> Result<(Client, Submission)> {
        self.run.backend.get_or_insert_with(|| backend.to_owned());
        self.run.destination(context)
    }

    /// Lets the options override the job. Returns false if they ask only to see it, which is then done.
    pub fn apply_to(&self, job: &mut Job, client: &Client, submission: &mut Submission) -> Result<bool> {
        drop(self.run.apply_to(job)?);
        // In the job, they are in its file too.
        if !submission.options.is_empty() {
            let backend = client.backend_named(self.backend())?.name;
            job.options.entry(backend).or_default().extend(std::mem::take(&mut submission.options));
        }
        if self.print_job || self.run.dry_run {
            let dry_run = client.dry_run(job, submission)?;
            self.print_job.then(|| print::out(job.to_file()?.trim_end())).transpose()?;
            self.run.dry_run.then(|| self.run.print_request(&dry_run)).transpose()?;
        }
        Ok(!self.print_job && !self.run.dry_run)
    }
}
