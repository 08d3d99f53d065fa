fn main() -> std::process::ExitCode {
    // SAFETY: no thread has been started.
    unsafe { runyard::cli::main(Default::default(), Default::default()) }
}
