"""Runs a command on an emulated terminal, and prints the screen halfway and at the end, as JSON.

Usage: screen.py PATTERN COMMAND... Halfway is when the pattern shows. The file `seen` is then made.
"""

import contextlib
import json
import os
import pty
import re
import sys
import termios
from pathlib import Path

import pyte

screen, frames = pyte.Screen(160, 100), []
stream = pyte.ByteStream(screen)


def frame():
    return "\n".join(row.rstrip() for row in screen.display).rstrip()


pid, terminal = pty.fork()
if pid == 0:
    termios.tcsetwinsize(1, (screen.lines, screen.columns))
    os.execvpe(sys.argv[2], sys.argv[2:], {**os.environ, "TERM": "xterm-256color"})
with contextlib.suppress(OSError):
    while data := os.read(terminal, 1 << 16):
        stream.feed(data)
        if not frames and re.search(sys.argv[1], frame()):
            frames.append(frame())
            Path("seen").touch()
assert os.waitpid(pid, 0)[1] == 0, frame()
assert not screen.cursor.hidden
print(json.dumps([*frames, frame()]))
