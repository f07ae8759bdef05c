//! The process's signals, standard streams and exit.

use std::{
    fmt::Display,
    io::{
        Write, {self},
    },
};

use anyhow::Result;

/// Prints a line to stderr. Unlike `eprintln!`, it does not panic if stderr is closed.
pub fn print_diagnostic(line: impl Display) {
    drop(writeln!(io::stderr(), "{line}"));
}

/// Prints a line to stdout. A broken pipe, as after `head` has exited, is not an error.
pub fn print_line(line: impl Display) -> Result<()> {
    match writeln!(io::stdout(), "{line}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

/// Prints a warning to stderr.
pub fn print_note(note: impl Display) {
    print_diagnostic(format_args!("dspk: note: {note}"));
}

/// Opens /dev/null on each closed standard descriptor, which a result file would otherwise be assigned.
/// Rust's runtime does this for the executable, but Python's does not for `python -m dspk`.
#[cfg(unix)]
pub fn reserve_standard_descriptors() {
    use std::os::fd::AsRawFd;
    let open_null = || std::fs::File::options().read(true).write(true).open("/dev/null").ok();
    std::iter::from_fn(open_null).take_while(|file| file.as_raw_fd() <= libc::STDERR_FILENO).for_each(std::mem::forget);
}

/// Makes SIGINT, SIGTERM and SIGHUP delete unfinished results and exit, unless the parent process
/// has set the signal to be ignored, as `nohup` does.
pub fn install_signal_handlers() -> Result<()> {
    #[cfg(unix)]
    let ignored_signals: Vec<_> = [libc::SIGINT, libc::SIGTERM, libc::SIGHUP].into_iter().filter(is_ignored).collect();
    ctrlc::set_handler(|| {
        dspk_io::output::discard_all_outputs(|| {
            print_diagnostic("\ndspk: interrupted, and unfinished outputs were deleted");
            exit(130);
        });
    })?;
    // With SIGXFSZ ignored, a write past `ulimit -f` returns an error, and is handled like any other.
    #[cfg(unix)]
    for signal in ignored_signals.into_iter().chain([libc::SIGXFSZ]) {
        // SAFETY: no handler is installed.
        unsafe { libc::signal(signal, libc::SIG_IGN) };
    }
    Ok(())
}

#[cfg(unix)]
fn is_ignored(signal: &libc::c_int) -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and a null new action only reads the current one.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(*signal, std::ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}

/// Skips the exit handlers, during which CubeCL's threads can abort the process (tracel-ai/cubecl#1981).
pub fn exit(status: i32) -> ! {
    // SAFETY: results are closed or removed by now, and standard output is flushed line by line.
    unsafe { libc::_exit(status) }
}
