use runyard_core::Invalid;
use runyard_core::record::{Filter, Reader};
use runyard_core::state::Store;
use runyard_core::streams::Streams;

use super::Subject;
use crate::cli::Context;
use crate::cli::console::{Console, Style};
use crate::cli::lines::{JsonLines, Tail};
use crate::cli::outlet::Outlet;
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

    /// Only this attempt, counted from 0 [default: all]
    #[arg(long, value_name = "N")]
    attempt: Option<u32>,

    /// Only the last N lines
    #[arg(long, value_name = "N")]
    tail: Option<usize>,

    /// Leave out the [RANK] prefixes and runyard's notes. With one rank, the bytes are exactly the worker's
    #[arg(long, conflicts_with = "json")]
    raw: bool,
}

pub fn run(args: Args, context: &Context) -> Result<u8> {
    let mut run = args.subject.find(context)?;
    run.fetch_logs()?;
    args.check_against(&run)?;
    if args.subject.json {
        let mut lines = JsonLines::new();
        args.deliver(&mut run, &mut lines)?;
        lines.finish()?;
    } else {
        let style = Style { raw: args.raw, one_rank: args.ranks.len() == 1, outlives_reader: false };
        let mut console =
            Console::standard(&run.plan()?, style, context.terminal.clone(), Outlet::standard()?.0);
        args.deliver(&mut run, &mut console)?;
        console.finish()?;
    }
    Ok(0)
}

impl Args {
    /// Silence would look like a worker that printed nothing.
    fn check_against(&self, run: &Run) -> Result<()> {
        let starts = run.record().store().load()?.state.progress.starts;
        let workers = if starts.is_empty() { run.plan()?.workers() } else { Some(starts.len() as u32) };
        if let Some((rank, workers)) =
            self.ranks.iter().max().zip(workers).filter(|(rank, workers)| *rank >= workers)
        {
            let help = format!("its ranks go from 0 to {}", workers - 1);
            return Err(Invalid::new(format!("{} has no rank {rank}", run.id())).help(help).into());
        }
        let is_chosen = |(rank, _): &(u32, _)| self.ranks.is_empty() || self.ranks.contains(rank);
        let attempts =
            (0..).zip(starts).filter(is_chosen).map(|(_, starts)| starts).max().unwrap_or(0).max(1);
        let may_come = self.follow && !run.last_status().state.has_ended();
        match self.attempt {
            Some(attempt) if attempt >= attempts && !may_come => {
                let help = format!("its attempts go from 0 to {}", attempts - 1);
                Err(Invalid::new(format!("{} has no attempt {attempt}", run.id())).help(help).into())
            }
            _ => Ok(()),
        }
    }

    fn deliver(&self, run: &mut Run, to: &mut dyn Streams) -> Result<()> {
        let mut filter = Filter::default();
        (filter.ranks, filter.attempt) = (self.ranks.clone(), self.attempt);
        let mut reader = run.record().reader(filter);
        let has_ended = run.last_status().state.has_ended();
        let read = |reader: &mut Reader, to: &mut dyn Streams| {
            if has_ended { reader.read_to_end(to) } else { reader.read(to) }
        };
        if let Some(lines) = self.tail {
            let mut tail = Tail::new(lines);
            reader.keep_last_lines(lines)?;
            read(&mut reader, &mut tail)?;
            tail.replay(to)?;
        } else {
            read(&mut reader, to)?;
        }
        if self.follow {
            run.follow(&mut reader, to)?;
        }
        Ok(())
    }
}
