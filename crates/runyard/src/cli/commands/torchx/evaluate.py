"""Has the user's TorchX evaluate a component. The first argument names the file for the answer."""

import dataclasses
import json
import sys
import traceback
from pathlib import Path

NO_TORCHX = 3


def evaluate(name: str, arguments: list[str]) -> str:
    from torchx.runner.config import load_sections
    from torchx.specs import Role, materialize_appdef
    from torchx.specs.finder import get_component

    defaults = load_sections(prefix="component").get(name)
    app = materialize_appdef(get_component(name).fn, arguments, defaults)
    for role in app.roles:
        if type(role).pre_proc is not Role.pre_proc:
            raise TypeError(f"the pre_proc of {role.name} edits a request that runyard never makes")
    return json.dumps(dataclasses.asdict(app), default=str)


def main() -> int:
    answer, name, *arguments = sys.argv[1:]
    try:
        import torchx  # noqa: F401
    except ImportError:
        return NO_TORCHX
    try:
        Path(answer).write_text(evaluate(name, arguments))
    except Exception as error:
        # TorchX runs the user's file as text, like this script, whose two frames come first.
        frames = traceback.extract_tb(error.__traceback__)[2:]
        lines = [frame.lineno for frame in frames if frame.filename == "<string>"]
        place = f"line {lines[-1]}: " if lines else ""
        Path(answer).write_text(f"{place}{type(error).__name__}: {error}".strip())
        return 1
    return 0


sys.exit(main())
