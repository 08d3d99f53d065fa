use runyard_core::streams::Streams;
use runyard_core::{Invalid, Plan};
use runyard_record::Filter;

use super::Subject;
use crate::cli::Context;
use crate::cli::console::Style;
use crate::cli::lines::{JsonLines, Tail};
use crate::cli::plain_text::PlainText;
use crate::cli::raw_stdio::RawStdio;
use crate::cli::remote::{self, StdinUse};
use crate::cli::tasks::{LineFormat, Selection, TaskLines};
use crate::{Result, Run};

/// Show the workers' output, in the order that it came
#[derive(clap::Args)]
#[command(after_help = "Example:\n  runyard logs last -f --rank 0")]
pub struct Args {
    #[command(flatten)]
    subject: Subject,

    /// Go on until the run ends
    #[arg(short, long)]
    follow: bool,

    /// Only these workers, such as 0 or 0,3
    #[arg(long = "rank", value_name = "N", value_delimiter = ',')]
    ranks: Vec<u32>,

    /// Only this task, such as encode/17, or this stage
    #[arg(long, value_name = "NAME")]
    task: Option<String>,

    /// Only this attempt, counted from 0 [default: all]
    #[arg(long, value_name = "N")]
    attempt: Option<u32>,

    /// Only the last N lines
    #[arg(long, value_name = "N")]
    tail: Option<usize>,

    /// Leave out the prefixes and runyard's notes. With one rank or task, the bytes are exactly its own
    #[arg(long, conflicts_with = "json")]
    raw: bool,
}

pub fn run(args: Args, context: &Context) -> Result<u8> {
    if let Some(status) = remote::relay(context, Some(&args.subject.name), StdinUse::None)? {
        return Ok(status);
    }
    let mut run = args.subject.find(context)?;
    run.fetch_logs()?;
    let plan = run.plan()?;
    let selection = args.select(&plan)?;
    args.check_against(&run, selection.is_some())?;
    let had_terminals = plan.placement.had_terminals;
    if args.subject.json && selection.is_none() {
        let mut lines = JsonLines::new();
        args.deliver(&mut run, None, &mut PlainText::new(&mut lines, had_terminals))?;
        lines.finish()?;
    } else {
        let style = Style { raw: args.raw, one_rank: args.ranks.len() == 1, outlives_reader: false };
        let stdio = RawStdio::standard()?.0;
        let is_plain =
            [0, 1].map(|stream| had_terminals[stream] && !args.raw && !stdio[stream].is_terminal());
        let mut console = context.console(&plan, style, stdio);
        args.deliver(&mut run, selection, &mut PlainText::new(&mut console, is_plain))?;
        console.finish()?;
    }
    Ok(0)
}

impl Args {
    /// None unless the run is of tasks.
    fn select(&self, plan: &Plan) -> Result<Option<Selection>> {
        match (&plan.tasks, &self.task) {
            (Some(tasks), task) => Ok(Some(Selection::new(tasks, task.as_deref(), self.attempt)?)),
            (None, None) => Ok(None),
            (None, Some(_)) => Err(Invalid::new(format!("{} has no tasks", plan.run_id))
                .help("choose a worker with --rank")
                .into()),
        }
    }

    /// Silence would look like a worker that printed nothing.
    fn check_against(&self, run: &Run, has_tasks: bool) -> Result<()> {
        let starts = run.record().state()?.progress.starts;
        self.ranks.iter().try_for_each(|rank| run.ensure_rank(*rank))?;
        let is_chosen = |(rank, _): &(u32, _)| self.ranks.is_empty() || self.ranks.contains(rank);
        let attempts =
            (0..).zip(starts).filter(is_chosen).map(|(_, starts)| starts).max().unwrap_or(0).max(1);
        let may_come = self.follow && !run.last_status().state.has_ended();
        match self.attempt {
            Some(attempt) if attempt >= attempts && !may_come && !has_tasks => {
                let help = format!("its attempts go from 0 to {}", attempts - 1);
                Err(Invalid::new(format!("{} has no attempt {attempt}", run.id())).help(help).into())
            }
            _ => Ok(()),
        }
    }

    fn deliver(&self, run: &mut Run, selection: Option<Selection>, to: &mut dyn Streams) -> Result<()> {
        let mut filter = Filter::default();
        // A task's attempts are not those of its node's log.
        (filter.ranks, filter.attempt) = (self.ranks.clone(), self.attempt.filter(|_| selection.is_none()));
        let mut reader = run.record().reader(filter);
        let has_ended = run.last_status().state.has_ended();
        let mut tail = self.tail.map(Tail::new);
        if tail.is_none() && self.follow {
            return self.through_tasks(&selection, to, |to| run.follow(&mut reader, to)).map(drop);
        }
        if let Some(lines) = self.tail.filter(|_| selection.as_ref().is_none_or(Selection::is_everything)) {
            reader.keep_last_lines(lines)?;
        }
        self.through_tasks(&selection, tail.as_mut().map_or(&mut *to, |tail| tail), |to| {
            if has_ended { reader.read_to_end(to) } else { reader.read(to) }
        })?;
        tail.map_or(Ok(()), |tail| tail.replay(to))?;
        if self.follow {
            self.through_tasks(&selection, to, |to| run.follow(&mut reader, to))?;
        }
        Ok(())
    }

    fn through_tasks<T>(
        &self,
        selection: &Option<Selection>,
        to: &mut dyn Streams,
        read: impl FnOnce(&mut dyn Streams) -> T,
    ) -> T {
        let format = match (self.subject.json, self.raw) {
            (true, _) => LineFormat::Json,
            (_, true) => LineFormat::Raw,
            _ => LineFormat::Named,
        };
        match selection {
            Some(selection) => read(&mut TaskLines::new(to, format, selection.clone())),
            None => read(to),
        }
    }
}
