use std::io::Write;

use clap_complete::Shell;

use crate::Result;
use crate::cli::command_line;

/// Print a completion script for a shell
#[derive(clap::Args)]
#[command(after_help = "Example:\n  source <(runyard completions bash)")]
pub struct Args {
    #[arg(ignore_case = true)]
    shell: Shell,
}

pub fn run(args: &Args) -> Result<u8> {
    // Given a closed stdout, the generator would panic.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut command_line(), "runyard", &mut script);
    std::io::stdout().write_all(&script)?;
    Ok(0)
}
