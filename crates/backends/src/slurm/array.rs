//! Submits a sweep's runs as job arrays. Each element becomes its run's own script.

use std::collections::BTreeSet;
use std::path::Path;

use runyard_backend::batch::Batch;
use runyard_backend::request::{shell_line, text};
use runyard_backend::staging::packed;
use runyard_backend::{Error, Launched, Request, Result, Submitted};
use runyard_core::state::{self, Outcome, State, Store};
use runyard_host::Environment;
use runyard_record::CodeFile;

use super::script::{BatchScript, step_name};
use super::{Handle, client, element, flags, observe, submit};

/// Keeps a command line, and sbatch's script, well within their limits.
const AT_ONCE: usize = 10_000;

struct Element<'a> {
    /// In the batch.
    place: usize,
    request: &'a Request<'a>,
    script: BatchScript,
    /// Those that are not about this run alone. An array's elements have them in common.
    directives: Vec<String>,
}

impl<'a> Element<'a> {
    fn all(batch: &Batch<'a>, dry_run: bool) -> Result<Vec<Self>> {
        let element = |(place, request): (usize, &'a Request<'a>)| {
            let script = BatchScript::new(request, None, dry_run)?;
            let name = flags::directive("job-name", Some(&request.plan.run_id))?;
            let all = script.text.lines().skip(1).take_while(|line| line.starts_with("#SBATCH "));
            let common = all.filter(|line| *line != name && !line.starts_with("#SBATCH --output="));
            Ok(Self { place, request, directives: common.map(String::from).collect(), script })
        };
        batch.requests.iter().enumerate().map(element).collect()
    }

    /// Slurm has no arrays of heterogeneous jobs.
    fn fits_an_array(&self) -> bool {
        self.directives.iter().all(|line| line != "#SBATCH hetjob")
    }

    /// The flag that makes it wait for these jobs, and for what the user has named.
    fn after(&self, jobs: &[String]) -> Vec<String> {
        let theirs = self.script.flags.get("dependency").cloned().flatten();
        let theirs = theirs.map(|theirs| theirs + ",").unwrap_or_default();
        Vec::from_iter(
            (!jobs.is_empty()).then(|| format!("--dependency={theirs}afterany:{}", jobs.join(":"))),
        )
    }
}

fn arrays<'e, 'a>(elements: &'e [Element<'a>], size: usize) -> impl Iterator<Item = &'e [Element<'a>]> {
    let alike = elements.chunk_by(|a, b| a.fits_an_array() && a.directives == b.directives);
    alike.flat_map(move |alike| alike.chunks(size.clamp(1, AT_ONCE)))
}

fn indexes(count: usize, limit: Option<u32>) -> String {
    format!("--array=0-{}{}", count - 1, limit.map(|limit| format!("%{limit}")).unwrap_or_default())
}

fn array_script(batch: &Batch<'_>, elements: &[Element<'_>]) -> String {
    let [archive, link, code, partial] =
        [CodeFile::Archive, CodeFile::Top, CodeFile::WorkingFolder, CodeFile::Partial].map(CodeFile::name);
    let file_name = |path: &Path| text(Path::new(path.file_name().unwrap_or_default()));
    let case = |(index, Element { request, .. }): (usize, &Element<'_>)| {
        let (script, log) =
            (step_name(&request.launch.tag) + ".sh", request.record.backend_log(request.launch.number));
        format!("{index}) set -- {} ;;\n", shell_line([request.record.id(), &script, &file_name(&log)]))
    };
    let cases: String = elements.iter().enumerate().map(case).collect();
    let runs = shell_line(elements[0].request.record.dir().parent().map(text));
    let (sweep, indexes, directives) =
        (batch.sweep, indexes(elements.len(), batch.limit), elements[0].directives.join("\n"));
    format!(
        r#"#!/bin/sh
#SBATCH --job-name={sweep}
#SBATCH {indexes}
#SBATCH --output=/dev/null
{directives}

case $SLURM_ARRAY_TASK_ID in
{cases}esac
record={runs}/$1
cd "$record" || exit 125
exec >>"$3" 2>&1
top=$(readlink {link}) || top={code}
if [ -e {archive} ] && [ ! -e "$top" ]; then
  rm -rf {partial} && mkdir -p {partial} "$(dirname "$top")" || exit 125
  tar -xof {archive} -C {partial} && mv {partial} "$top" || exit 125
fi
cd / && exec /bin/sh "$record/$2"
"#
    )
}

pub(super) fn render(batch: &Batch<'_>) -> Result<String> {
    let mut shown = String::new();
    for elements in arrays(&Element::all(batch, true)?, AT_ONCE) {
        if elements[0].fits_an_array() {
            shown += &(array_script(batch, elements) + "\n");
        }
        for Element { request, script, .. } in elements {
            shown += &format!("# --- The script of {}\n{}\n", request.plan.run_id, script.text);
        }
    }
    Ok(shown)
}

pub(super) fn submit(
    environment: &Environment,
    batch: &Batch<'_>,
    accept: &mut dyn FnMut(Submitted),
) -> Result<()> {
    let (elements, config) = (Element::all(batch, false)?, client::config(environment));
    let (size, cluster) = (largest_array(&config), client::setting(&config, "ClusterName"));
    let mut accept = |job: String| {
        let handle =
            Handle { job, borrowed: false, user: client::user(), cluster: cluster.map(String::from) };
        accept(Submitted::new(&handle.job, &handle));
    };
    // An array's limit covers that array alone, so under a limit each waits for those before it.
    let going = batch.going.iter().filter_map(Launched::handle::<Handle>).filter(|handle| !handle.borrowed);
    let going: BTreeSet<String> = going.map(|handle| element::whole(&handle.job).to_owned()).collect();
    let (mut earlier, mut singles) = (Vec::from_iter(going), Vec::<String>::new());
    for elements in arrays(&elements, size) {
        let first = &elements[0];
        first.request.reporter.check_interrupted()?;
        if size == 0 || !first.fits_an_array() {
            // Single jobs form as many chains as may run at once.
            let before = batch.limit.map(|limit| match singles.len().checked_sub(limit as usize) {
                Some(place) => &singles[place..=place],
                None => &earlier[..],
            });
            packed::unpack(first.request.record)?;
            let path = submit::write(first.request, &first.script)?;
            let job = send(first, &path, &first.after(before.unwrap_or_default()))?;
            singles.push(job.clone());
            accept(job);
            continue;
        }
        earlier.append(&mut singles);
        let after = first.after(if batch.limit.is_some() { &earlier } else { &[] });
        let (job, count, refusal) = send_what_fits(batch, elements, &after)?;
        (0..count).for_each(|index| accept(format!("{job}_{index}")));
        refusal.map_or(Ok(()), Err)?;
        earlier = vec![job];
    }
    Ok(())
}

/// 0 where the cluster allows none.
fn largest_array(config: &str) -> usize {
    let scheduler = client::setting(config, "SchedulerParameters").unwrap_or_default();
    let tasks = scheduler.split(',').find_map(|setting| setting.strip_prefix("max_array_tasks="));
    let limits = client::setting(config, "MaxArraySize").into_iter().chain(tasks);
    limits.filter_map(|limit| limit.parse().ok()).min().unwrap_or(1_001)
}

/// Each limit on submitted jobs, of a user, an account or a QOS, has this in its name.
fn is_over_limit(words: &str) -> bool {
    words.contains("Submit") || client::is_queue_full(words)
}

fn send(first: &Element<'_>, path: &Path, arguments: &[String]) -> Result<String> {
    let mut sbatch = submit::sbatch(first.request, path, &first.script, arguments);
    submit::send(first.request, &mut sbatch).map_err(|error| match error {
        Error::Backend { message, .. } if is_over_limit(&message) => {
            let limit = message.split_whitespace().find(|word| is_over_limit(word)).unwrap_or("MaxJobCount");
            Error::Full(format!("Slurm's limit on submitted jobs is reached ({limit})"))
        }
        other => other,
    })
}

/// Returns the array's id, how many it holds, and why that is not all.
fn send_what_fits(
    batch: &Batch<'_>,
    elements: &[Element<'_>],
    after: &[String],
) -> Result<(String, usize, Option<Error>)> {
    for Element { request, script, .. } in elements {
        submit::write(request, script)?;
    }
    let first = &elements[0];
    let path = batch.dir.join(element::script_name(batch.tag, first.place));
    submit::write_script(&path, &array_script(batch, elements))?;
    let arguments = |count| [after, &[indexes(count, batch.limit)]].concat();
    // Slurm refuses an array whole, and does not say how much room there is.
    let fits = |count: &usize| {
        let arguments = [arguments(*count), vec!["--test-only".to_owned()]].concat();
        let answer = client::with_retry(|| {
            client::output(&mut submit::sbatch(first.request, &path, &first.script, &arguments))
        });
        !answer.is_err_and(|failure| is_over_limit(&failure.words))
    };
    let (mut count, mut refusal) = (elements.len(), None);
    loop {
        match send(first, &path, &arguments(count)) {
            Err(error @ Error::Full(_)) => {
                count = Vec::from_iter(1..count).partition_point(fits);
                if count == 0 {
                    return Err(error);
                }
                refusal = Some(error);
            }
            sent => return Ok((sent?, count, refusal)),
        }
    }
}

/// Withdraws, with one command, those of these runs that no agent has begun. Returns the others.
pub(super) fn withdraw<'a>(environment: &Environment, runs: &[&'a Launched]) -> Result<Vec<&'a Launched>> {
    let (mut waiting, mut begun) = (Vec::new(), Vec::new());
    for run in runs {
        if end_unless_begun(run)? { &mut waiting } else { &mut begun }.push(*run);
    }
    let ids = element::condense(observe::live_jobs(environment, &waiting)?);
    ids.chunks(AT_ONCE / 10).try_for_each(|ids| client::cancel(environment, ids, None))?;
    Ok(begun)
}

/// Records the cancel of a run that no agent has begun, since none will. One that starts now sees the end, and leaves.
pub(super) fn end_unless_begun(run: &Launched) -> Result<bool> {
    let is_waiting = |state: &State| state.lease.is_none() && state.launch == run.header.launch.number;
    let close = |state: &mut State| {
        if is_waiting(state) {
            state.close(Outcome::Cancelled);
        }
    };
    let mut store = run.record.store();
    let closed = state::update(&mut store, close)
        .inspect_err(|error| tracing::debug!(%error, "cannot record the cancel"));
    Ok(is_waiting(&closed.or_else(|_| store.load().map(|latest| latest.state))?))
}
