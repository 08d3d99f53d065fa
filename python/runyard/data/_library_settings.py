"""The settings that common libraries keep in native code or for each thread.

Each has a known default, so no import in another process is needed to find those that have changed.
"""

from __future__ import annotations

import functools
import importlib
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple


class Kind(NamedTuple):
    """Its functions are given the module. A dict is compared and set key by key."""

    read: Callable[[Any], Any]
    write: Callable[[Any, Any], object]
    default: Any


def _by_calls(getter: str, setter: str, default: object) -> Kind:
    return Kind(lambda it: getattr(it, getter)(), lambda it, new: getattr(it, setter)(new), default)


def _by_keywords(getter: str, setter: str, **default: object) -> Kind:
    return Kind(
        lambda it: getattr(it, getter)(), lambda it, new: getattr(it, setter)(**new), default
    )


def _attributes(owner: Callable[[Any], Any] = lambda it: it, **default: object) -> Kind:
    def write(module: Any, new: dict[str, object]) -> None:
        for name, value in new.items():
            setattr(owner(module), name, value)

    return Kind(lambda it: {name: getattr(owner(it), name) for name in default}, write, default)


def _pandas_options(*, of_display: bool) -> Kind:
    def read(config: Any) -> dict[str, Any]:
        names = sorted(config._registered_options.keys() - config._deprecated_options.keys())
        shown = ("display.", "plotting.", "styler.")
        found = {it: config.get_option(it) for it in names if it.startswith(shown) == of_display}
        return {k: it for k, it in found.items() if it != config._registered_options[k].defval}

    return Kind(read, lambda it, new: [it.set_option(*item) for item in new.items()], {})


def _set_autocast(torch: Any, types: dict[str, str]) -> None:
    for device, name in types.items():
        torch.set_autocast_enabled(device, True)
        torch.set_autocast_dtype(device, getattr(torch, name))


def _set_filters(filters: list[Any]) -> None:
    warnings.resetwarnings()
    warnings.filters[:] = filters  # type: ignore[index]


PRINTING = {"precision": 8, "threshold": 1000, "edgeitems": 3, "linewidth": 75, "suppress": False}
PRINTING_TEXT = {"nanstr": "nan", "infstr": "inf", "sign": "-", "floatmode": "maxprec"}
# Rows may hold these libraries' values, so their settings matter to any function.
IN_ROWS = ("decimal", "locale", "csv", "numpy", "pandas", "pyarrow", "duckdb")
KINDS: dict[tuple[str, str], Kind] = {
    ("csv", "field_size_limit"): _by_calls("field_size_limit", "field_size_limit", 131072),
    ("decimal", "context"): _attributes(
        lambda it: it.getcontext(), prec=28, rounding="ROUND_HALF_EVEN", Emin=-999999, Emax=999999
    ),
    ("decimal", "traps"): Kind(
        lambda it: sorted(signal.__name__ for signal, on in it.getcontext().traps.items() if on),
        lambda it, new: setattr(
            it.getcontext(), "traps", {k: k.__name__ in new for k in it.getcontext().traps}
        ),
        ["DivisionByZero", "InvalidOperation", "Overflow"],
    ),
    ("locale", "categories"): Kind(
        lambda it: {
            name: it.setlocale(getattr(it, name))
            for name in ("LC_COLLATE", "LC_MONETARY", "LC_NUMERIC", "LC_TIME")
        },
        lambda it, new: [it.setlocale(getattr(it, name), own) for name, own in new.items()],
        dict.fromkeys(["LC_COLLATE", "LC_MONETARY", "LC_NUMERIC", "LC_TIME"], "C"),
    ),
    ("numpy", "errors"): _by_keywords(
        "geterr", "seterr", divide="warn", over="warn", under="ignore", invalid="warn"
    ),
    ("numpy", "printing"): _by_keywords(
        "get_printoptions",
        "set_printoptions",
        formatter=None,
        legacy=False,
        **PRINTING,
        **PRINTING_TEXT,
    ),
    ("pandas._config.config", "options"): _pandas_options(of_display=False),
    ("pandas._config.config", "display"): _pandas_options(of_display=True),
    ("PIL.Image", "limits"): _attributes(MAX_IMAGE_PIXELS=89478485),
    ("PIL.ImageFile", "limits"): _attributes(LOAD_TRUNCATED_IMAGES=False),
    ("jax", "config"): _attributes(
        lambda it: it.config, jax_enable_x64=False, jax_default_matmul_precision=None
    )._replace(write=lambda it, new: [it.config.update(*item) for item in new.items()]),
    ("sklearn", "config"): _by_keywords(
        "get_config",
        "set_config",
        assume_finite=False,
        transform_output="default",
        enable_metadata_routing=False,
        array_api_dispatch=False,
    ),
    ("torch", "dtype"): Kind(
        lambda it: str(it.get_default_dtype()).removeprefix("torch."),
        lambda it, new: it.set_default_dtype(getattr(it, new)),
        "float32",
    ),
    ("torch", "autocast"): Kind(
        lambda it: {
            device: str(it.get_autocast_dtype(device)).removeprefix("torch.")
            for device in ("cpu", "cuda")
            if hasattr(it, "get_autocast_dtype") and it.is_autocast_enabled(device)
        },
        _set_autocast,
        {},
    ),
    ("torch", "grad"): _by_calls("is_grad_enabled", "set_grad_enabled", True),
    ("torch", "deterministic"): _by_calls(
        "get_deterministic_debug_mode", "set_deterministic_debug_mode", 0
    ),
    ("torch", "matmul"): _by_calls(
        "get_float32_matmul_precision", "set_float32_matmul_precision", "highest"
    ),
    ("torch.backends.cudnn", "flags"): _attributes(
        enabled=True, benchmark=False, deterministic=False
    ),
    ("torch.backends.cudnn", "tf32"): _attributes(allow_tf32=True),
    ("torch.backends", "all"): _attributes(fp32_precision="none"),
    ("torch.backends", "matmul"): _attributes(lambda it: it.cuda.matmul, fp32_precision="none"),
    ("torch.backends", "conv"): _attributes(lambda it: it.cudnn.conv, fp32_precision="tf32"),
    ("torch.backends", "rnn"): _attributes(lambda it: it.cudnn.rnn, fp32_precision="tf32"),
}

# What this process has been given. Some hold for one thread, and DuckDB calls functions from many.
_given: dict[tuple[str, str], Any] = {}
_thread = threading.local()


class Setting(NamedTuple):
    """Of one of the KINDS, or else a function that makes it."""

    value: Any

    def assign(self, module: str, name: str) -> None:
        global _given
        _given = {**_given, (module, name): self.value}
        in_this_thread()


def changed(packages: set[str]) -> Iterator[tuple[tuple[str, str], Setting]]:
    """For a function that uses these installed packages, any of which may call another."""
    for (module, name), kind in KINDS.items():
        is_used = module.partition(".")[0] in IN_ROWS or packages.difference(IN_ROWS)
        # Notebooks set these for their own tables.
        if not (is_used and module in sys.modules) or (
            name == "display" and "pandas" not in packages
        ):
            continue
        try:
            value, default = kind.read(sys.modules[module]), kind.default
        except (AttributeError, RuntimeError):
            # An older PyTorch lacks `fp32_precision`, and once that is set the older flags raise.
            if not module.startswith("torch"):
                raise
            continue
        if isinstance(default, dict) and default:
            value, default = (
                {k: value[k] for k in default if k in value and value[k] != default[k]},
                {},
            )
        if value != default:
            yield (module, name), Setting(value)


def of_python(called: set[str], packages: set[str]) -> Iterator[tuple[tuple[str, str], Setting]]:
    """Shells and test runners change these too, so they count once the script has."""
    if "sys.setrecursionlimit" in called:
        limit = sys.getrecursionlimit()
        yield ("sys", "recursion"), Setting(functools.partial(sys.setrecursionlimit, limit))
    if "sys.set_int_max_str_digits" in called and hasattr(sys, "set_int_max_str_digits"):
        digits = sys.get_int_max_str_digits()
        yield ("sys", "digits"), Setting(functools.partial(sys.set_int_max_str_digits, digits))
    if sys.warnoptions or called & {"warnings.simplefilter", "warnings.filterwarnings"}:
        # A category's package is imported with it, so those that cannot warn are left out.
        others, known = packages.difference(IN_ROWS), {"builtins", "__main__", *IN_ROWS}
        filters = [
            it for it in warnings.filters if others or it[2].__module__.partition(".")[0] in known
        ]
        # No other action changes a result.
        if any(action == "error" for action, *_ in filters):
            yield ("warnings", "filters"), Setting(functools.partial(_set_filters, filters))


def in_this_thread() -> None:
    if _given and getattr(_thread, "given", None) is not _given:
        _thread.given = _given
        for (module, name), value in _given.items():
            if (module, name) in KINDS:
                KINDS[module, name].write(importlib.import_module(module), value)
            else:
                value()


def in_any_thread(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def with_settings(*arguments: Any) -> Any:
        in_this_thread()
        return function(*arguments)

    return with_settings if _given else function
