"""A session's folder in `data_root`, which holds a folder for each stage."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import hashlib
import os
import re
import shutil
import stat
from pathlib import Path

from .._errors import BadInput

LOCK, JOB = "lock", "job"
UNSHARED = (
    "give a data_root that this process and every node have at the same path, as on NFS; "
    "on Kubernetes, mount it with options={'claims': 'NAME:/PATH'} and run this script in a pod "
    "that has it too"
)


def token() -> str:
    return os.urandom(8).hex()


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode(errors="surrogatepass")).hexdigest()[:20]


def remove(folder: Path) -> None:
    """Renames it first, so that nobody finds half of it, and a late task cannot write into it."""
    with contextlib.suppress(OSError):
        folder = folder.rename(folder.with_name(f"removed-{token()}"))
    shutil.rmtree(folder, ignore_errors=True)


def draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.{token()}.draft")


def sync(path: Path) -> None:
    """Waits until the disk has a file's bytes or a folder's names. NFS may refuse them only now."""
    file = os.open(path, os.O_RDONLY)
    try:
        os.fsync(file)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some FUSE file systems have none.
            raise
    finally:
        os.close(file)


def write_whole(path: Path, data: bytes) -> None:
    draft = draft_of(path)
    try:
        draft.write_bytes(data)
        sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def make_shared(root: Path) -> None:
    """In a team's folder, all of the team can add to it, and none remove what is another's."""
    root.mkdir(parents=True, exist_ok=True)
    above = root.parent.stat()
    if above.st_mode & (stat.S_IWGRP | stat.S_IWOTH) and root.stat().st_uid == os.geteuid():
        with contextlib.suppress(OSError):
            if not above.st_mode & stat.S_IWOTH:
                os.chown(root, -1, above.st_gid)
            root.chmod(stat.S_IMODE(above.st_mode) | stat.S_ISVTX)


class Store:
    """A named job has the same folder in each run, and leaves it behind unless it succeeds."""

    folder: Path
    # By the clock of the folder's file system, in nanoseconds.
    began: int
    # The same in each run of a named job, until it has succeeded.
    job: str

    def __init__(self, root: Path, name: str | None) -> None:
        self.is_named, self._owner = name is not None, os.getpid()
        # Only this host can be trusted to see that a lock of its own is free.
        unnamed = f"session-{digest(os.uname().nodename)[:8]}"
        try:
            root.mkdir(parents=True, exist_ok=True)
            for abandoned in root.glob(f"{unnamed}-*"):
                with contextlib.suppress(OSError), (abandoned / LOCK).open("r+b") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    remove(abandoned)
            if name is None:
                # Until it is locked, it must not look abandoned.
                self._take(root / f"new-{token()}")
                self.folder = self.folder.rename(root / f"{unnamed}-{token()}")
            else:
                readable = re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)[:80]
                self._take(root / f"job-{readable}-{digest(name, os.geteuid())[:8]}")
        except BlockingIOError:
            advice = "wait for it to end, or give this one another job_name"
            raise BadInput(f"the job {name} is already running\n  help: {advice}") from None
        except OSError as error:
            advice = "give a data_root that you may write to, and that has room"
            raise BadInput(f"cannot use {root}: {error.strerror}\n  help: {advice}") from None

    def _take(self, folder: Path) -> None:
        folder.mkdir(0o755, exist_ok=True)
        self.folder, self._lock = folder, (folder / LOCK).open("ab")
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._lock.close()
            raise
        except OSError:  # Lustre is often mounted without locks.
            pass
        # Where data_root is in the project, this keeps it out of the code snapshot.
        write_whole(folder / ".gitignore", b"*\n")
        self.began = (folder / ".gitignore").stat().st_ctime_ns
        self._is_resumed = (folder / JOB).exists()
        if self.is_named and not self._is_resumed:
            write_whole(folder / JOB, token().encode())
            sync(folder)
        self.job = (folder / JOB).read_text(errors="replace") if self.is_named else token()

    def is_open(self) -> bool:
        return not self._lock.closed and self._owner == os.getpid()

    def discard(self, folder: Path) -> None:
        if self.is_open():
            remove(folder)

    def clear(self) -> None:
        for stage in list(self.folder.glob("stage-*")):
            remove(stage)

    def close(self, *, has_failed: bool) -> None:
        has_stages = any(self.folder.glob("stage-*"))
        if not (has_failed and self.is_named and (has_stages or self._is_resumed)):
            # In this order, a crash meanwhile leaves a folder that a later run knows.
            self.clear()
            self._lock.close()
            shutil.rmtree(self.folder, ignore_errors=True)
        self._lock.close()
