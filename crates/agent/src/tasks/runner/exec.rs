//! Starts a task's process without copying this one.
//!
//! `std::process::Command` forks as soon as a child needs a parent-death signal, which doubles what a start costs, and
//! `posix_spawn` cannot set that signal.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

/// `execvpe` may copy a batch's arguments to the stack.
const STACK_WORDS: usize = 256 << 10;

struct ExecArguments<'a> {
    path: &'a CStr,
    arguments: Vec<*const c_char>,
    env: Vec<*const c_char>,
    stdin: c_int,
    output: [c_int; 2],
    parent: libc::pid_t,
    error: c_int,
}

/// The stack that each child has until it has become its program.
pub(super) struct Exec(Vec<u128>);

impl Exec {
    pub fn new() -> Self {
        Self(vec![0; STACK_WORDS])
    }

    /// The child leads a process group of its own, and dies with this thread. It inherits the folder, and stdin
    /// unless it is given one.
    ///
    /// This process must have no signal handlers: one could run in the child, on the memory that they share.
    pub fn spawn<'a>(
        &mut self,
        path: &CStr,
        arguments: &[CString],
        env: impl Iterator<Item = &'a CString>,
        stdin: Option<BorrowedFd<'_>>,
        output: [BorrowedFd<'_>; 2],
    ) -> io::Result<i32> {
        let mut launch = ExecArguments {
            path,
            arguments: arguments.iter().map(|text| text.as_ptr()).chain([std::ptr::null()]).collect(),
            env: env.map(|text| text.as_ptr()).chain([std::ptr::null()]).collect(),
            stdin: stdin.map_or(0, |fd| fd.as_raw_fd()),
            output: output.map(|fd| fd.as_raw_fd()),
            parent: std::process::id() as libc::pid_t,
            error: 0,
        };
        let (stack, flags) =
            (self.0.as_mut_ptr_range().end, libc::CLONE_VM | libc::CLONE_VFORK | libc::SIGCHLD);
        // SAFETY: this thread is suspended until the child has called exec or exited, so `launch`, all that it points to
        // and the stack outlive their use, and nothing else touches them meanwhile.
        let pid = unsafe { libc::clone(become_program, stack.cast(), flags, (&raw mut launch).cast()) };
        match (pid, launch.error) {
            (-1, _) => Err(io::Error::last_os_error()),
            (_, 0) => Ok(pid),
            (_, error) => Err(io::Error::from_raw_os_error(error)),
        }
    }
}

extern "C" fn become_program(launch: *mut c_void) -> c_int {
    // SAFETY: `launch` is that of `spawn`, which waits. These are plain system calls, which neither allocate nor lock.
    unsafe {
        let launch = &mut *launch.cast::<ExecArguments<'_>>();
        let no_signals: libc::sigset_t = std::mem::zeroed();
        let is_ready = libc::setpgid(0, 0) == 0
            && libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as libc::c_ulong) == 0
            && libc::getppid() == launch.parent
            && libc::dup2(launch.stdin, 0) == 0
            && libc::dup2(launch.output[0], 1) == 1
            && libc::dup2(launch.output[1], 2) == 2
            // Rust ignores it for itself.
            && libc::signal(libc::SIGPIPE, libc::SIG_DFL) != libc::SIG_ERR
            && libc::sigprocmask(libc::SIG_SETMASK, &no_signals, std::ptr::null_mut()) == 0;
        if is_ready {
            libc::execvpe(launch.path.as_ptr(), launch.arguments.as_ptr(), launch.env.as_ptr());
        }
        launch.error = *libc::__errno_location();
        libc::_exit(127)
    }
}
