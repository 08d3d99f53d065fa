//! Sends a job, and the files that it needs, to the machine that is to submit it.

use std::path::{Path, PathBuf};

use runyard_core::job::Options;
use runyard_core::yaml::Source;
use runyard_core::{Invalid, Job};
use runyard_remote::{Attachment, Call, KnownRun, Project};

use super::{Attention, Located, Remote, SITE_VARIABLES, SUBMITTING, StdinUse, pass_on};
use crate::cli::Context;
use crate::cli::foreground::FollowArgs;
use crate::{Environment, LoadedSite, Result};

const STDIN: &str = "/dev/stdin";

/// What the flags of `run`, `map` and `sweep` say beside the job.
pub(in crate::cli) struct Flags<'a> {
    pub cluster: Option<&'a str>,
    pub backend: Option<&'a str>,
    pub options: Options,
    pub following: &'a FollowArgs,
    /// The job files, which may have come from stdin.
    pub sources: &'a [Source],
    pub call: Option<&'a Path>,
}

/// The machine of the flag, else of the job, else of the site, with the command for it.
pub(in crate::cli) fn destination<'a>(
    context: &'a Context,
    on: Option<&str>,
    cluster: Option<&str>,
    backend: Option<&str>,
) -> Result<Option<(Remote<'a>, Call)>> {
    if context.invocation.words.is_empty() {
        return Ok(None);
    }
    let (named, login) = (
        context.invocation.on.as_deref().or(on),
        LoadedSite::login(cluster, backend, &Environment::current())?,
    );
    let login = login.filter(|login| named.is_none_or(|host| host == login.host || cluster.is_some()));
    let Some(host) = named.or(login.as_ref().map(|login| login.host.as_str())) else { return Ok(None) };
    let remote = context.remote(host)?;
    let mut call = remote.same_call();
    pass_on(&mut call, SITE_VARIABLES);
    if let Some(login) = login {
        // The server puts an attachment's path in a variable that has its name.
        let file = login.team_file.name();
        call.variables.extend([
            ("RUNYARD_CLUSTER".into(), login.cluster.into()),
            ("RUNYARD_CONFIG".into(), file.into()),
        ]);
        call.attachments.push((file.into(), Attachment::Text(login.team_file.text().to_owned())));
    }
    Ok(Some((remote, call)))
}

/// None if the job is to be submitted here.
pub(in crate::cli) fn job(job: &Job, flags: Flags<'_>, context: &Context) -> Result<Option<u8>> {
    if !SUBMITTING.contains(&context.invocation.name.as_str()) {
        return Ok(None);
    }
    let Some((remote, mut call)) = destination(context, job.on.as_deref(), flags.cluster, flags.backend)?
    else {
        return Ok(None);
    };
    let client = context.client_without_site()?;
    let selection = client.selection(job, &flags.options)?;
    let outgoing = client.outgoing(&selection)?;
    call.project = Some(Project::new(outgoing, &context.known()?, remote.host.name())?);

    let texts =
        flags.sources.iter().map(|source| (source.name().into(), Attachment::Text(source.text().to_owned())));
    // A list that is not here may be there. A sweep's points are known by their list's path, which a copy would change.
    let lists = job
        .tasks
        .values()
        .flat_map(|stage| &stage.lines)
        .map(Path::new)
        .filter(|path| path.exists() && !path.is_dir() && context.invocation.name != "sweep");
    call.attachments.extend(
        texts.chain(lists.chain(flags.call).map(|path| (path.to_owned(), Attachment::Path(path.to_owned())))),
    );
    point_at_mirror(&mut call, &selection.scope.here());
    pass_on(&mut call, &job.secrets);
    let is_spent = call.attachments.iter().any(|(path, _)| path == Path::new(STDIN));
    let is_one_run = job.tasks.is_empty() && context.invocation.name == "run";
    let stdin = if is_spent || !job.tasks.is_empty() {
        StdinUse::None
    } else {
        stdin_use(flags.following, is_one_run)
    };
    let run =
        KnownRun { code: Some(selection), secrets: job.secrets.clone(), ..KnownRun::on(remote.host.name()) };
    remote.attend(call, Attention { stdin, run: Some(run), is_quiet: false }).map(Some)
}

fn stdin_use(following: &FollowArgs, is_one_run: bool) -> StdinUse {
    match (following.no_stdin, following.detach || !is_one_run) {
        (true, _) => StdinUse::None,
        (_, true) => StdinUse::Withheld,
        _ => StdinUse::Worker,
    }
}

/// The absolute path of something in the submitter's folder means its copy. Any other is taken for one of the other machine.
fn point_at_mirror(call: &mut Call, here: &Path) {
    for word in &mut call.words {
        let text = word.to_string_lossy().into_owned();
        let (before, path) = text.split_at(text.find("=/").map_or(0, |sign| sign + 1));
        let (path, is_attached) =
            (Path::new(path), call.attachments.iter().any(|(given, _)| given == Path::new(path)));
        if let Some(inner) = path.strip_prefix(here).ok().filter(|_| path.exists() && !is_attached) {
            *word = format!("{before}{}", Path::new(".").join(inner).display()).into();
        }
    }
}

/// `changes` is a job file with the keys that change.
pub(in crate::cli) fn resume(
    located: &Located<'_>,
    following: &FollowArgs,
    new_code: bool,
    changes: Option<(PathBuf, &Source)>,
    secrets: &[String],
) -> Result<u8> {
    let (remote, mut call) = (&located.remote, located.same_call());
    let known = remote.context.known()?;
    let of_sweep = || -> Result<_> {
        let status: serde_json::Value = remote.ask_json(&["status", "--json", "--", &located.name])?;
        let ids = [&status["id"], &status["sweep"]].into_iter().filter_map(|id| id.as_str());
        Ok(ids.flat_map(|id| known.find(id)).next())
    };
    let earlier = located.known.clone().map_or_else(of_sweep, |run| Ok(Some(run)))?;
    let (code, mut all_secrets) = earlier.map(|run| (run.code, run.secrets)).unwrap_or_default();
    if new_code {
        let unknown = Invalid::new(format!(
            "{} was not submitted from this machine, so its code is not here",
            located.name
        ))
        .help("resume it where it was submitted, or submit it again");
        let outgoing = remote.context.client_without_site()?.outgoing(code.as_ref().ok_or(unknown)?)?;
        call.project = Some(Project::new(outgoing, &known, remote.host.name())?);
    }
    call.attachments.extend(changes.map(|(path, source)| (path, Attachment::Text(source.text().to_owned()))));
    code.iter().for_each(|code| point_at_mirror(&mut call, &code.scope.here()));
    all_secrets.extend_from_slice(secrets);
    pass_on(&mut call, &all_secrets);
    let run = KnownRun { code, secrets: all_secrets, ..KnownRun::on(remote.host.name()) };
    remote.attend(call, Attention { stdin: stdin_use(following, true), run: Some(run), is_quiet: false })
}
