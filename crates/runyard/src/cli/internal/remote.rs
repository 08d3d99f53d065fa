use crate::Result;

/// Serve a client on another machine, over stdin and stdout. ssh starts this
#[derive(clap::Args)]
pub struct Args {
    /// Print this process's variables instead
    #[arg(long)]
    environment: bool,
}

pub fn run(args: &Args) -> Result<u8> {
    if args.environment { runyard_remote::print_environment() } else { runyard_remote::serve() }?;
    Ok(0)
}
