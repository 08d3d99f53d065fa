"""Turns functions, arguments and options into what the broker is sent."""

from __future__ import annotations

import hashlib
import re
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from .._errors import BadInput
from .._module_changes import is_users
from .._pickling import UNPICKLABLE, Packer, unsendable
from .._script_packing import Rest
from ..client._job import Job
from . import _broker as wire
from ._broker_client import BrokerClient
from ._functions import Pickled, Rests
from ._future import Future, Key, pickling

# A larger function is a file, which each node fetches once.
SMALL_FUNCTION_BYTES = 1 << 10
FUNCTIONS_KEPT = 64


class Function(Key):
    name = b"call"


class Sent:
    """The function of a `map`, which is pickled again only for a new module."""

    def __init__(self, outgoing: Outgoing, fn: Any, named_after: object = None) -> None:
        self._fn, self._named_after = fn, named_after
        self.renew(outgoing)

    def renew(self, outgoing: Outgoing) -> Function:
        self.modules = outgoing.modules
        self.function = outgoing.function(self._fn, self._named_after)
        return self.function


class Outgoing:
    def __init__(self, client: BrokerClient, rest: Rest) -> None:
        self._client, self._rests = client, Rests(rest)
        self._lock = threading.RLock()
        self._by_identity: dict[int, tuple[Pickled, Function]] = {}
        self._by_digest: dict[bytes, Function] = {}
        self._specs: dict[str, int] = {}
        # The modules that arguments have led to, and those of them that are the project's.
        self._seen: set[str] = set()
        self.modules: frozenset[str] = frozenset()

    def spec(self, options: Mapping[str, Any]) -> int:
        text = Job(**options).to_json()
        if text not in self._specs:
            self._client.check_open()
            key = next(self._client.keys)
            if error := self._client.ask(wire.SPEC, key, text.encode())[2]:
                raise BadInput(error.decode())
            self._specs[text] = key
        return self._specs[text]

    def submit(
        self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any], spec: int
    ) -> Future[Any]:
        function = fn.function if type(fn) is Sent else self.function(fn)
        modules = fn.modules if type(fn) is Sent else self.modules
        file: list[int] = []

        def path() -> str:
            file.append(next(self._client.keys))
            return self._client.values.outgoing(file[0])

        futures: dict[Future[Any], int] = {}
        pickling.client, pickling.inputs = self._client, futures
        if not hasattr(pickling, "packer"):
            pickling.packer = Packer()
        try:
            data = pickling.packer.pack((args, kwargs), path)
        except UNPICKLABLE as error:
            raise unsendable("an argument", error) from error
        finally:
            pickling.client = pickling.inputs = None
        if not self._seen.issuperset(pickling.packer.modules):
            self._note_modules(pickling.packer.modules)
        if modules is not self.modules:
            function = fn.renew(self) if type(fn) is Sent else self.function(fn)
        inputs: list[Key | Future[Any]] = [function, *futures]
        if data is None:
            self._client.broker.send(wire.PUT, file[0])
            inputs.append(Key(self._client, file[0]))
        return self._client.submit(function.name, spec, inputs, data or b"")

    def _note_modules(self, modules: set[str]) -> None:
        """Functions go again, with what the script has changed in these."""
        with self._lock:
            if new := set(filter(is_users, modules - self._seen)):
                self.modules |= new
                self._by_identity.clear()
            self._seen |= modules

    def function(self, fn: Callable[..., object], named_after: object = None) -> Function:
        known = self._by_identity.get(id(fn))
        if known and known[0].is_current(fn):
            return known[1]
        if not callable(fn):
            raise BadInput(f"cannot call a {type(fn).__name__}\n  help: pass a function")
        try:
            pickled = Pickled(fn, self._rests, self.modules)
        except UNPICKLABLE as error:
            raise unsendable("the function", error) from error
        data, pickled.data = pickled.data, b""
        digest = hashlib.sha256(data).digest()
        with self._lock:
            function = self._by_digest.pop(digest, None) or self._put(data, named_after or fn)
            self._by_digest[digest], self._by_identity[id(fn)] = function, (pickled, function)
            for kept in (self._by_digest, self._by_identity):
                if len(kept) > FUNCTIONS_KEPT:
                    del kept[next(iter(kept))]  # type: ignore[arg-type]
        return function

    def _put(self, data: bytes, fn: object) -> Function:
        self._client.check_open()
        key = next(self._client.keys)
        if len(data) > SMALL_FUNCTION_BYTES:
            Path(self._client.values.outgoing(key)).write_bytes(data)
            data = b""
        self._client.broker.send(wire.PUT, key, data)
        function = Function(self._client, key)
        name = getattr(getattr(fn, "func", fn), "__name__", type(fn).__name__)
        function.name = re.sub(r"\W", "", str(name), flags=re.ASCII)[:60].encode() or b"call"
        return function
