"""Runs commands as an ordinary user on the hosts of testbed/vm.sh."""

import contextlib
import json
import os
import shlex
import subprocess
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any

PATIENCE = 300
AS_ADA = ["/run/site/as-ada", "sh", "-ec"]


def eventually(what: str, is_so: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE
    while not is_so():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(1)


class Command(subprocess.Popen[str]):
    """Its stderr is in its stdout."""

    printed = ""

    def wait_for(self, text: str, count: int = 1) -> None:
        assert self.stdout
        while self.printed.count(text) < count:
            line = self.stdout.readline()
            assert line, f"it ended without `{text}`:\n{self.printed}"
            self.printed += line

    def ends(self, *statuses: int) -> str:
        assert self.stdout
        with self:
            self.printed += self.stdout.read()
        assert self.returncode in (statuses or (0,)), self.printed
        return self.printed


class Guest:
    """A project and a RUNYARD_HOME of a test's own, below `top`.

    Scripts signal each other through files in $FLAGS, which is not on NFS.
    """

    def __init__(self, top: str) -> None:
        self._name = name = uuid.uuid4().hex[:8]
        self.dir, self.flags = f"{top}/{name}", f"/tmp/{name}"
        self.home = f"{self.dir}/home"
        self._started: list[Command] = []
        self._enter: list[str] = []
        # Tests share the copy of the binary, which is slow to make.
        folders = f"{self.dir}/project {self.home} {self.flags} {top}/binaries"
        self._start(
            "login", *AS_ADA, f"mkdir -p {folders}; ln -s {top}/binaries {self.home}"
        ).ends()

    def _start(self, host: str, *words: str) -> Command:
        vm = [os.environ["RUNYARD_TEST_VM"], "root", host, "timeout", str(PATIENCE)]
        pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        self._started.append(Command([*vm, *words], stdin=subprocess.DEVNULL, text=True, **pipes))
        return self._started[-1]

    def start(self, script: str, host: str = "login") -> Command:
        prepare = f"cd {self.dir}/project; export RUNYARD_HOME={self.home} FLAGS={self.flags}"
        return self._start(host, *self._enter, *AS_ADA, f"{prepare}; {script}")

    def run(self, script: str, status: int = 0, host: str = "login") -> str:
        return self.start(script, host).ends(status)

    def as_root(self, script: str, host: str = "head") -> str:
        return self._start(host, "sh", "-ec", script).ends()

    def write(self, name: str, script: str) -> None:
        """The script may call `await NAME`, which returns once that flag is set."""
        start = f'FLAGS={self.flags}\nawait() {{ until [ -e "$FLAGS/$1" ]; do sleep 0.5; done; }}\n'
        self.put(name, start + script)

    def put(self, name: str, text: str) -> None:
        self.run(f"printf %s {shlex.quote(text)} >{name}")

    def set_flag(self, name: str) -> None:
        self.run(f": >$FLAGS/{name}")

    def submit(self, arguments: str, host: str = "login") -> str:
        return self.run(f"runyard run -d {arguments}", host=host).split()[-1]

    def status(self, run: str = "last", host: str = "login") -> Any:
        return json.loads(self.run(f"runyard status {run} --json 2>/dev/null", host=host))

    @contextlib.contextmanager
    def quota_used_up(self, resource: str = "blocks") -> Iterator[None]:
        limits = {"blocks": "0 1 0 0", "files": "0 0 0 1"}[resource]
        self.as_root(f"setquota -u ada {limits} /srv/homes")
        try:
            yield
        finally:
            self.as_root("setquota -u ada 0 0 0 0 /srv/homes")

    def confine(self, limit: str, value: str) -> None:
        """Later commands run in a cgroup with no controllers, below one that has this limit."""
        top = f"/sys/fs/cgroup/{self._name}"
        self.as_root(f"mkdir -p {top}/leaf; echo {value} >{top}/{limit}")
        self._enter = ["sh", "-ec", f'echo 0 >{top}/leaf/cgroup.procs; exec "$@"', "sh"]

    def close(self) -> None:
        self.as_root("scancel -u ada; pkill -KILL -u ada || :")
        for command in self._started:
            with command:
                command.kill()
