//! The kernel's interface for holding system calls: see seccomp_unotify(2).

use std::io;
use std::mem::offset_of;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use libc::{seccomp_data, seccomp_notif, seccomp_notif_addfd, seccomp_notif_resp, sock_filter};
use nix::errno::Errno;

use super::calls::{Holding, OPEN_FLAGS, PathIntent, Syscall, SyscallKind};

/// `AUDIT_ARCH_*`. On any other machine it matches no call, so the check of support refuses it.
const ARCHITECTURE: u32 = if cfg!(target_arch = "x86_64") { 0xC000_003E } else { 0xC000_00B7 };
const CONTINUE: u32 = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32;

fn send(listener: &OwnedFd, mut answer: seccomp_notif_resp) -> nix::Result<i32> {
    // SAFETY: the answer has the type that the request names.
    Errno::result(unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &mut answer) })
}

fn program(calls: &[Syscall], holding: Holding) -> Vec<sock_filter> {
    let step = |code: u32, k: u32, jt, jf| sock_filter { code: code as u16, jt, jf, k };
    let load = |offset: usize| step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, offset as u32, 0, 0);
    let test = |test, value, skip_if_true, skip_if_false| {
        step(libc::BPF_JMP | test | libc::BPF_K, value, skip_if_true, skip_if_false)
    };
    let [allow, hold] = [libc::SECCOMP_RET_ALLOW, libc::SECCOMP_RET_USER_NOTIF]
        .map(|action| step(libc::BPF_RET | libc::BPF_K, action, 0, 0));
    let mut program = vec![
        load(offset_of!(seccomp_data, arch)),
        test(libc::BPF_JEQ, ARCHITECTURE, 1, 0),
        allow,
        load(offset_of!(seccomp_data, nr)),
    ];
    for call in calls {
        let on_flags = |argument: usize, flags: i32, if_any, if_none| {
            let argument = offset_of!(seccomp_data, args) + 8 * argument;
            vec![load(argument), test(libc::BPF_JSET, flags as u32, 0, 1), if_any, if_none]
        };
        let hold_if = |argument, flags| on_flags(argument, flags, hold, allow);
        let body = match call.kind {
            // This is how some C libraries ask about a file that is open.
            SyscallKind::Stat { flags: Some(flags), .. } if holding == Holding::Looks => {
                on_flags(flags, libc::AT_EMPTY_PATH, allow, hold)
            }
            _ if holding == Holding::Looks => vec![hold],
            SyscallKind::Always(PathIntent::Look | PathIntent::Measure) => vec![allow],
            SyscallKind::Open(flags) if holding == Holding::Changes => hold_if(flags, OPEN_FLAGS),
            SyscallKind::Stat { flags: Some(flags), .. } => hold_if(flags, libc::AT_SYMLINK_NOFOLLOW),
            SyscallKind::Statx => hold_if(2, libc::AT_SYMLINK_NOFOLLOW),
            _ => vec![hold],
        };
        program.push(test(libc::BPF_JEQ, call.number as u32, 0, body.len() as u8));
        program.extend(body);
    }
    program.push(allow);
    program
}

/// Filters the calling thread, and returns the descriptor on which its calls arrive.
pub(super) fn install(calls: &[Syscall], holding: Holding) -> io::Result<OwnedFd> {
    let mut steps = program(calls, holding);
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    // Without SPEC_ALLOW, older kernels turn on a mitigation that slows all computing.
    let mut flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW;
    let attempt = |flags: libc::c_ulong| {
        // SAFETY: the program outlives the call.
        Errno::result(unsafe {
            libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &program)
        })
    };
    // From Linux 5.19, a signal need not interrupt a call that is being looked at.
    flags |= libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV;
    let mut result = attempt(flags);
    if result == Err(Errno::EINVAL) {
        flags &= !libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV;
        result = attempt(flags);
    }
    if result == Err(Errno::EACCES) {
        nix::sys::prctl::set_no_new_privs()?;
        result = attempt(flags);
    }
    // SAFETY: the kernel has just made this descriptor.
    Ok(unsafe { OwnedFd::from_raw_fd(result? as i32) })
}

/// A filter cannot be removed, so this tries one on a thread that then ends.
pub(super) fn check_support() -> io::Result<()> {
    if !cfg!(any(target_arch = "x86_64", target_arch = "aarch64")) {
        return Err(io::Error::other("its CPU is neither x86-64 nor Arm"));
    }
    let scope = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    if scope.trim() == "3" || (scope.trim() == "2" && !nix::unistd::geteuid().is_root()) {
        return Err(io::Error::other("kernel.yama.ptrace_scope hides workers' calls from the agent"));
    }
    // A kernel that knows the request goes on to look for the call, and finds none.
    let probe = || {
        let listener = install(&[], Holding::Changes)?;
        match add(
            &listener,
            seccomp_notif_addfd {
                id: 0,
                flags: 0,
                srcfd: listener.as_raw_fd() as u32,
                newfd: 0,
                newfd_flags: 0,
            },
        ) {
            Err(Errno::ENOENT) => Ok(()),
            _ => Err(io::Error::other("that takes Linux 5.9")),
        }
    };
    std::thread::Builder::new().spawn(probe)?.join().unwrap_or_else(|_| Err(io::ErrorKind::Other.into()))
}

pub(super) fn receive(listener: &OwnedFd) -> io::Result<seccomp_notif> {
    loop {
        // SAFETY: it is plain numbers, and the kernel wants them zeroed.
        let mut call: seccomp_notif = unsafe { std::mem::zeroed() };
        // SAFETY: the call has the type that the request names.
        match Errno::result(unsafe {
            libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &mut call)
        }) {
            // ENOENT: its caller was interrupted first.
            Err(Errno::EINTR | Errno::ENOENT) => {}
            received => return Ok(received.map(|_| call)?),
        }
    }
}

/// Lets the call go on, or makes it fail with the error.
pub(super) fn release(listener: &OwnedFd, call: &seccomp_notif, result: io::Result<()>) {
    let (error, flags) =
        result.map_or_else(|error| (-error.raw_os_error().unwrap_or(libc::EIO), 0), |()| (0, CONTINUE));
    // It fails only if the caller has gone.
    let _ = send(listener, seccomp_notif_resp { id: call.id, val: 0, error, flags });
}

pub(super) fn finish(listener: &OwnedFd, call: &seccomp_notif, result: i64) -> io::Result<()> {
    Ok(send(listener, seccomp_notif_resp { id: call.id, val: result, error: 0, flags: 0 }).map(drop)?)
}

/// Fails if a signal has ended the call.
pub(super) fn check_waiting(listener: &OwnedFd, call: &seccomp_notif) -> io::Result<()> {
    // SAFETY: the request takes the address of an id.
    let result = unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_ID_VALID, &call.id) };
    Ok(Errno::result(result).map(drop)?)
}

fn add(listener: &OwnedFd, request: seccomp_notif_addfd) -> nix::Result<i32> {
    // SAFETY: the request has the type that its number names.
    Errno::result(unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_ADDFD, &request) })
}

pub(super) fn add_descriptor(
    listener: &OwnedFd,
    call: &seccomp_notif,
    file: &impl AsRawFd,
    number: Option<i32>,
    flags: i32,
) -> io::Result<i32> {
    let request = seccomp_notif_addfd {
        id: call.id,
        flags: number.map_or(0, |_| libc::SECCOMP_ADDFD_FLAG_SETFD as u32),
        srcfd: file.as_raw_fd() as u32,
        newfd: number.unwrap_or_default() as u32,
        newfd_flags: flags as u32,
    };
    Ok(add(listener, request)?)
}
