use std::io;
use std::sync::mpsc;
use std::time::Duration;

use runyard_client::sessions::{Frame, Target};
use runyard_core::streams::Streams;
use runyard_record::Filter;

use crate::cli::console::Style;
use crate::cli::lines::Tail;
use crate::cli::raw_stdio::RawStdio;
use crate::cli::remote::{self, StdinUse};
use crate::cli::session::WorkerArgs;
use crate::cli::{Context, print};
use crate::{Error, Result};

const EARLIER_LINES: usize = 10;
/// The answer to the last line comes through the record, which may be a second behind.
const LAST_OUTPUT: Duration = Duration::from_millis(1500);

/// Show one worker's output and give it what you type, as for pdb. Ctrl-C or Ctrl-D detaches
#[derive(clap::Args)]
#[command(after_help = "Example:\n  runyard attach last --rank 0")]
pub struct Args {
    #[command(flatten)]
    worker: WorkerArgs,
}

pub fn run(args: &Args, context: &Context) -> Result<u8> {
    if let Some(status) = remote::relay(context, Some(&args.worker.name), StdinUse::Worker)? {
        return Ok(status);
    }
    let rank = args.worker.rank;
    args.worker.with_session(context, &Target::Stdin, |mut run, _, mut session| {
        print::note(&format!("attached to rank {rank} on {}; Ctrl-C or Ctrl-D detaches", session.node));
        run.fetch_logs()?;
        let style = Style { raw: true, one_rank: true, outlives_reader: false };
        let mut console = context.console(&run.plan()?, style, RawStdio::standard()?.0);
        let mut filter = Filter::default();
        filter.ranks = vec![rank];
        let (mut reader, mut tail) = (run.record().reader(filter), Tail::new(EARLIER_LINES));
        reader.keep_last_lines(EARLIER_LINES)?;
        reader.read(&mut tail)?;
        tail.replay(&mut console)?;
        console.flush()?;

        let (input, (ending, ended)) = (session.input.clone(), mpsc::channel());
        std::thread::spawn(move || input.send_all(io::stdin()));
        let at_end_of_run = ending.clone();
        std::thread::spawn(move || {
            let followed = run.follow(&mut reader, &mut console).and_then(|_| Ok(console.finish()?));
            at_end_of_run.send(followed)
        });
        std::thread::spawn(move || {
            let last = session.receive();
            std::thread::sleep(LAST_OUTPUT);
            ending.send(match last {
                Some(Frame::End) => Ok(()),
                Some(_) => {
                    print::note(&format!("rank {rank} has ended"));
                    Ok(())
                }
                None => Err(Error::backend(format!("the connection to {} has ended", session.node))),
            })
        });
        ended.recv().unwrap_or(Ok(())).map(|()| 0)
    })
}
