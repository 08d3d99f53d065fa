use std::path::PathBuf;

use runyard_core::job::Command;
use runyard_core::yaml::Source;
use runyard_record::Filter;

use crate::cli::foreground::FollowArgs;
use crate::cli::remote::{self, Located};
use crate::cli::settings::SettingArgs;
use crate::cli::{Context, points};
use crate::{Result, Submission};

/// Start an ended run again, under the same id and output folder; or a sweep's points that did not succeed
#[derive(clap::Args)]
#[command(
    mut_args = without_default,
    after_help = "What no option changes stays as it was.\n\nExamples:\n  runyard resume last\n  runyard resume last --memory 1G --time 12h"
)]
pub struct Args {
    /// A run's id, the start of one, or `last`
    #[arg(value_name = "RUN")]
    name: String,

    /// Arguments to add to the run's command
    #[arg(value_name = "ARGS", last = true)]
    arguments: Vec<String>,

    /// For the Python package: a job file with the keys that change
    #[arg(long, value_name = "FILE", hide = true)]
    changes: Option<PathBuf>,

    /// Take a new snapshot of the run's folder. A run with no snapshot always uses the code as it is now
    #[arg(long)]
    new_code: bool,

    #[command(flatten)]
    following: FollowArgs,

    #[command(flatten)]
    settings: SettingArgs,
}

/// The defaults that `run` gives these options do not hold here.
fn without_default(option: clap::Arg) -> clap::Arg {
    let help = option.get_help().map(ToString::to_string).unwrap_or_default();
    option.help(help.split(" [default: ").next().unwrap_or_default().to_owned())
}

impl Args {
    fn submission(&self, file: Option<&Source>) -> Result<Submission> {
        let mut submission = self.following.submission();
        self.settings.add_options(&mut submission);
        let changes = &mut submission.changes;
        if let Some(file) = file {
            *changes = file.parse()?;
        }
        if !self.arguments.is_empty() {
            changes.command = Some(Command::Words(self.arguments.clone()));
        }
        self.settings.apply_to_role(changes);
        self.settings.apply_to_whole(changes);
        Ok(submission)
    }
}

pub fn run(args: &Args, context: &Context) -> Result<u8> {
    let file = args.changes.as_deref().map(remote::read_source).transpose()?;
    let submission = args.submission(file.as_ref())?;
    if let Some(located) = Located::find(context, &args.name)? {
        let (changes, secrets) = (args.changes.clone().zip(file.as_ref()), &submission.changes.secrets);
        return remote::submit::resume(&located, &args.following, args.new_code, changes, secrets);
    }
    let client = context.client()?;
    if let Some(mut sweep) = client.find_sweep(&args.name)? {
        return points::start_and_follow(&args.following, None, context, || {
            sweep.resume_with(args.new_code, &submission).map(|()| sweep)
        });
    }
    let mut run = client.find(&args.name)?;
    run.reconcile()?;
    let mut filter = Filter::default();
    filter.first_attempts = run.record().state()?.progress.starts;
    filter.skipped_journals = run.record().journals()?;
    args.following.start_and_follow(context, filter, || run.resume(args.new_code, &submission).map(|()| run))
}
