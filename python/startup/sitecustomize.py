"""Each worker's Python imports this as it starts, for stacks, `--preload`, JAX and snapshots."""

import os
import sys


def _answer_with_stacks() -> None:
    path = os.environ.get("RUNYARD_STACKS")
    if not path:
        return
    import faulthandler

    sigwinch = 28  # The signal module takes a millisecond to import.
    try:
        dump = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    except OSError:  # The worker has passed its variables to another machine or container.
        return
    faulthandler.register(sigwinch, dump, all_threads=False)


def _mark_plain_listings() -> None:
    """When a folder of a snapshot is listed, the agent makes real folders of the links in it.

    Only a walk needs that. An import, like any `listdir`, sees names alone: this ending says so.
    """
    import posix

    plain = posix.listdir

    def listdir(path: object = None) -> object:
        if isinstance(path, str) and path:
            try:
                return plain(path + "/./.")
            except OSError:  # The error should name the path as it was given.
                pass
        return plain(path)  # type: ignore[call-overload]

    listdir.__module__, listdir.__qualname__ = "posix", "listdir"  # So that it pickles by name.
    posix.listdir = listdir  # type: ignore[assignment]
    # Older versions of pathlib keep it in a class, where a function would become a method.
    if sys.version_info >= (3, 11):
        os.listdir = listdir  # type: ignore[assignment]
        os.supports_fd.add(listdir)


def _import_from_the_snapshot(project: str, snapshot: str) -> None:
    """An editable install names the project's folders, where the code may have changed since."""

    def copy_of(path: str) -> str:
        copy = snapshot + path[len(project) :]
        is_installed = path.startswith((sys.prefix + "/", sys.base_prefix + "/", snapshot))
        if is_installed or "-packages" in path or not (path + "/").startswith(project + "/"):
            return path
        for end in ("", ".py"):
            # Where the snapshot only links to the project, the two are one.
            if os.path.exists(copy + end) and os.path.exists(path + end):
                return path if os.path.samefile(copy + end, path + end) else copy
        return copy if os.path.exists(copy) else path

    sys.path[:] = map(copy_of, sys.path)
    for name, module in list(sys.modules.items()):
        if name.startswith("__editable___"):  # setuptools' finder for one install.
            mapping = getattr(module, "MAPPING", {})
            mapping.update({package: copy_of(path) for package, path in mapping.items()})


def _make_way() -> None:
    """Runs the sitecustomize that this one hides, as Python would have."""
    path, ours = sys.path[:], sys.modules.pop(__name__)
    sys.path[:] = [folder for folder in path if folder != os.path.dirname(__file__)]
    hidden = [(place, folder) for place, folder in enumerate(path) if folder not in sys.path]
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)
        for place, folder in hidden:
            sys.path.insert(place, folder)


if "RUNYARD_SNAPSHOT" in os.environ:
    _import_from_the_snapshot(*os.environ["RUNYARD_SNAPSHOT"].split("\n", 1))
if "RUNYARD_LINKS" in os.environ:
    _mark_plain_listings()
_make_way()
if os.environ.get("RUNYARD_ADAPT_JAX") == "1":
    import _runyard_jax

    _runyard_jax.adapt_on_import()
if "RUNYARD_PRELOAD" in os.environ:
    try:
        import _runyard_preload
    except BaseException:  # Python would go on, and run the program with no rank.
        os._exit(1)
    _runyard_preload.serve()
_answer_with_stacks()
