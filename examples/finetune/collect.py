"""Writes a raw corpus that needs no download: the docstrings of Python's standard library."""

from __future__ import annotations

import argparse
import ast
import json
import sysconfig
from pathlib import Path

DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    for module in modules:
        nodes = [
            it for it in ast.walk(ast.parse(module.read_bytes())) if isinstance(it, DOCUMENTED)
        ]
        rows = [{"module": module.stem, "text": ast.get_docstring(node)} for node in nodes]
        lines = "".join(f"{json.dumps(row)}\n" for row in rows)
        (folder / f"{module.stem}.jsonl").write_text(lines)
    print(f"wrote {len(modules)} files to {folder}")


if __name__ == "__main__":
    main()
