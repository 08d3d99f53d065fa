"""Each worker's Python imports this as it starts, for stacks, steps, `--preload` and snapshots."""

import os
import sys

TYPE_CHECKING = False  # Importing typing would delay every worker.
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


class _AfterImport:
    """Acts on a module once the program has imported it, as an import here could change it."""

    def __init__(self) -> None:
        self.actions: dict[str, Callable[[Any], object]] = {}
        self.on_find: Callable[[str], None] = lambda _: None

    def add(self, name: str, action: "Callable[[Any], object]") -> None:
        if name in sys.modules:
            action(sys.modules[name])
            return
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)
        earlier = self.actions.get(name, lambda _: None)
        self.actions[name] = lambda module: (earlier(module), action(module))

    def find_spec(self, name: str, path: "Any", target: "Any" = None) -> "Any":
        self.on_find(name)
        if name not in self.actions:
            return None
        later = [
            it for it in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(it, "find_spec")
        ]
        spec: Any = next(filter(None, (it.find_spec(name, path, target) for it in later)), None)
        # Other kinds of loader serve many modules.
        if spec and getattr(spec.loader, "name", None) == name:
            loader = spec.loader

            def exec_module(module: "Any") -> None:
                del loader.exec_module
                loader.exec_module(module)
                self.actions.pop(name, lambda _: None)(module)

            loader.exec_module = exec_module
        return spec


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


def _report_deaths(threading: "Any") -> None:
    """Python calls `_shutdown` when the main thread has ended, to wait for the others."""
    shutdown, pid = threading._shutdown, os.getpid()

    def report_and_shut_down() -> None:
        # A prompt and pytest leave the last error there too, with frames that start further in.
        error = getattr(sys, "last_value", None)
        top = getattr(getattr(error, "__traceback__", None), "tb_frame", None)
        if not top or top.f_back or sys.flags.interactive:
            error = _fatal_errors[-1] if _fatal_errors else None
        if isinstance(error, Exception) and os.getpid() == pid:
            try:  # noqa: SIM105
                _own_module("_runyard_exit").report(error)
            except Exception:
                pass
        shutdown()

    threading._shutdown = report_and_shut_down


def _note_hydras_errors(utils: "Any") -> None:
    """Hydra prints an exception in its own way, with advice after it, and exits."""
    run = utils.run_and_report

    def run_and_report(*arguments: "Any", **named: "Any") -> "Any":
        try:
            return run(*arguments, **named)
        except SystemExit as leaving:
            if leaving.code == 1 and isinstance(leaving.__context__, Exception):
                _fatal_errors.append(leaving.__context__)
            raise

    utils.run_and_report = run_and_report


def _note_nested_torchrun(api: "Any") -> None:
    """In a gang, a torchrun for one node leaves each worker to train by itself."""
    launch = api.launch_agent

    def launch_agent(config: "Any", *arguments: "Any", **named: "Any") -> "Any":
        if config.max_nodes == 1 and os.environ.get("WORLD_SIZE", "1") != "1":
            import contextlib

            with contextlib.suppress(OSError, KeyError):
                open(os.environ["RUNYARD_PROBE"] + ".nested", "w").close()
        return launch(config, *arguments, **named)

    api.launch_agent = launch_agent


def _list_event_files(writer: "Any") -> None:
    """Tells the agent which of TensorBoard's files are this worker's, wherever they are."""
    make = writer.__init__

    def make_and_list(self: "Any", *arguments: "Any", **named: "Any") -> None:
        make(self, *arguments, **named)
        try:
            with open(os.environ["RUNYARD_PROBE"] + ".events", "ab") as listed:
                listed.write(os.fsencode(os.path.realpath(self._file_name)) + b"\0")
        except (OSError, AttributeError, KeyError):
            pass

    writer.__init__ = make_and_list


def _keep_lightnings_state(package: "Any") -> None:
    __import__("runyard.lightning").lightning._add_to_trainers(package)


def _keep_transformers_state(_: "Any") -> None:
    __import__("runyard.transformers")


def _own_module(name: str) -> "Any":
    path = sys.path[:]
    sys.path.append(_FOLDER)  # The program may have replaced the path by now.
    try:
        return __import__(name)
    finally:
        sys.path[:] = path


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


def _copy_code_without_reading(unreadable: str) -> None:
    """Many scripts keep a copy of their folder. A file that was left out is left out there too."""
    import shutil
    from collections.abc import Callable

    plain: Callable[..., object] = shutil.copytree

    def copytree(
        src: str,
        dst: str,
        symlinks: bool = False,
        ignore: object = None,
        copy_function: "Callable[[str, str], object]" = shutil.copy2,
        *rest: bool,
        **options: bool,
    ) -> object:
        def copy(source: str, target: str) -> None:
            # The sticky bit marks one that has only what workers have appended.
            if not (os.path.samefile(source, unreadable) or os.stat(source).st_mode & 0o1000):
                copy_function(source, target)
            elif not os.path.lexists(target):
                os.symlink(unreadable, target)

        chosen = copy if os.path.realpath(src) == os.getcwd() else copy_function
        return plain(src, dst, symlinks, ignore, chosen, *rest, **options)

    copytree.__module__, copytree.__qualname__ = "shutil", "copytree"  # So that it pickles by name.
    shutil.copytree = copytree  # type: ignore[assignment]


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
    sys.path[:] = [folder for folder in path if folder != _FOLDER]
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


_FOLDER, _after_import = os.path.dirname(__file__), _AfterImport()
_fatal_errors: "list[Exception]" = []
if "RUNYARD_SNAPSHOT" in os.environ:
    _import_from_the_snapshot(*os.environ["RUNYARD_SNAPSHOT"].split("\n", 1))
if "RUNYARD_LINKS" in os.environ:
    _mark_plain_listings()
if os.environ.get("RUNYARD_LINKS"):
    _copy_code_without_reading(os.environ["RUNYARD_LINKS"])
_make_way()
if os.environ.get("RUNYARD_ADAPT_JAX") == "1":
    _after_import.add("jax.distributed", __import__("_runyard_jax").adapt)
if "RUNYARD_PRELOAD" in os.environ:
    try:
        import _runyard_preload
    except BaseException:  # Python would go on, and run the program with no rank.
        os._exit(1)
    _runyard_preload.serve()
_answer_with_stacks()
if "RUNYARD_IMPORTS" in os.environ:
    _history = _own_module("_runyard_history").History(os.environ.pop("RUNYARD_IMPORTS"))
    _after_import.on_find = _history.on_find
if os.environ.get("RUNYARD_PROBE"):
    if "RUNYARD_FINDS" in os.environ and os.path.isdir(
        os.path.dirname(os.environ["RUNYARD_PROBE"])
    ):
        _own_module("_runyard_finds").Finds(os.environ["RUNYARD_FINDS"]).watch()
    if os.path.exists(os.environ["RUNYARD_PROBE"] + ".held"):
        _held = _own_module("_runyard_held")
        _held.Held(os.environ["RUNYARD_PROBE"] + ".held")
        _after_import.add("safetensors.torch", _held.hold_safetensors)
    _after_import.add("torch", lambda torch: _own_module("_runyard_probe").install(torch))
    _after_import.add("threading", _report_deaths)
    _after_import.add("torch.distributed.launcher.api", _note_nested_torchrun)
    if "SLURM_JOB_ID" in os.environ:
        _after_import.add(
            "torch.utils.data._utils.signal_handling",
            lambda module: _own_module("_runyard_loaders").install(module),
        )
    for _name in ("lightning.pytorch", "pytorch_lightning"):
        _after_import.add(_name, lambda package: _own_module("_runyard_lightning").install(package))
    _after_import.add("pdb", lambda pdb: _own_module("_runyard_prompts").watch(pdb))
    _after_import.add("hydra._internal.utils", _note_hydras_errors)
    _after_import.add(
        "tensorboard.summary.writer.event_file_writer",
        lambda module: _list_event_files(module.EventFileWriter),
    )
    _after_import.add(
        "tensorboardX.event_file_writer", lambda module: _list_event_files(module.EventsWriter)
    )
if os.environ.get("RUNYARD_KEEP_STATE") == "1":
    _after_import.add("lightning.pytorch", _keep_lightnings_state)
    _after_import.add("pytorch_lightning", _keep_lightnings_state)
    _after_import.add("transformers.trainer", _keep_transformers_state)
