"""Finds the function that `runyard ditask` is to call.

The command also runs this file's text, to look for the function before anything starts. That
imports none of the user's code, which may take many seconds.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import sys

BAD_INPUT = 2


def extend_path(package: str, module: str) -> None:
    """As ditask does, and after that the folders from which the package itself can be imported."""
    here, package = os.getcwd(), os.path.abspath(package)
    if sys.path[0] in ("", here):
        del sys.path[0]
    root = os.path.join(package, module.partition(".")[0])
    sys.path += [package, root, here]
    if os.path.isfile(os.path.join(package, "__init__.py")):
        sys.path.append(os.path.dirname(package))


def no_module(package: str, module: str) -> str:
    return (
        f"there is no module `{module}` in {os.path.abspath(package)}, and none is installed\n"
        "  help: name the function with --main MODULE.FUNCTION, and its folder with --package"
    )


def no_function(module: str, function: str, names: list[str]) -> str:
    import difflib

    guess = difflib.get_close_matches(function, names, 1)
    advice = f"did you mean `{guess[0]}`?" if guess else "name it with --main MODULE.FUNCTION"
    if function == "py":
        advice = f"name a function in place of the file, like --main {module}.main"
    return f"module `{module}` has no function `{function}`\n  help: {advice}"


def _look_for(package: str, module: str, function: str, strict: bool) -> str | None:
    """Returns what is certainly wrong."""
    import symtable

    extend_path(package, module)
    first, *others = module.split(".")
    spec = importlib.util.find_spec(first)
    for name in others:
        folders = list(spec.submodule_search_locations or ()) if spec else []
        spec = importlib.machinery.PathFinder.find_spec(name, folders)
    if not strict and not (spec and (spec.origin or "").startswith(os.path.abspath(package))):
        return None
    if spec is None:
        return no_module(package, module)
    source = spec.loader.get_source(spec.name) if spec.origin else ""  # type: ignore[union-attr]
    if source is None or any(it in source for it in ("import *", "__getattr__", "globals()")):
        return None
    names = list(symtable.symtable(source, module, "exec").get_identifiers())
    return None if function in names else no_function(module, function, names)


if __name__ == "__main__":
    if problem := _look_for(sys.argv[1], sys.argv[2], sys.argv[3], strict=len(sys.argv) > 4):
        print(problem)
        sys.exit(BAD_INPUT)
