"""The state that a handler can reach, so that a trial call can be undone."""

from __future__ import annotations

import functools
import io
import operator
import os
import random
import re
import sys
import sysconfig
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from enum import Enum
from pathlib import Path
from typing import Any

import numpy as np

from tokguard.evidence.randomness import same_randomness
from tokguard.upstream.mapping import is_tokenizer

_MOST_OBJECTS = 200_000
_LARGEST_ARRAY = 50_000_000
_ABSENT = object()
_DEVICE = re.compile(r"'(cuda|mps|xpu|device|device_map)\b")
_ATOMS = (str, bytes, int, float, complex, bool, type(None), range, slice)
# Objects from these packages hold nothing that a handler's result depends on and that its call changes.
_STEADY_PACKAGES = frozenset(
    [
        *("re", "regex", "_regex", "pathlib", "logging", "typing", "datetime", "decimal", "fractions", "operator"),
        *("string", "textwrap", "json", "jinja2", "datasets", "pyarrow", "tokenizers", "sentencepiece", "tiktoken"),
    ]
)
_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib") + os.sep, str(Path(__file__).parent.parent) + os.sep, "<frozen")


def is_library(filename: str) -> bool:
    return filename.startswith(_LIBRARY_FOLDERS) or "site-packages" in filename or "dist-packages" in filename


class Snapshot:
    """What `roots` lead to through closures, globals, attributes and containers, as it is now.

    The originals are put back in place. A copy of the handler would cost a tokenizer's load time, and would miss
    state in classes and modules. `package` is followed like the user's own code, even if it is installed.
    """

    def __init__(self, *roots: object, package: str = "") -> None:
        self.complete = True
        """False if something was found that cannot be put back, such as a generator, an open file or a model."""
        self.names_a_device = False
        """The code speaks of a GPU or another device."""
        self._package = package
        self._undo: list[Callable[[], object]] = []
        seen: dict[int, object] = {}
        waiting = list(roots)
        while waiting and len(seen) < _MOST_OBJECTS:
            if type(value := waiting.pop()) not in _ATOMS and id(value) not in seen:
                seen[id(value)] = value
                waiting.extend(self._note(value))
        self.complete &= not waiting

    def restore(self) -> None:
        for undo in self._undo:
            undo()

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Undo the block's effect on this state, on the global generators and on later forks."""
        threads = os.environ.get("TOKENIZERS_PARALLELISM")
        # A Rust tokenizer that has once used its threads loses them, or hangs, in every later fork.
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        try:
            with same_randomness():
                yield
        finally:
            self.restore()
            if threads is None:
                os.environ.pop("TOKENIZERS_PARALLELISM", None)
            else:
                os.environ["TOKENIZERS_PARALLELISM"] = threads

    def _note(self, value: Any) -> Iterable[object]:
        """Record how to put `value` back, and return what it leads to."""
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, types.MethodType):
            return value.__self__, value.__func__
        if isinstance(value, types.BuiltinMethodType | types.MethodWrapperType):
            return (value.__self__,)
        if isinstance(value, functools.partial):
            return value.func, value.args, value.keywords
        if isinstance(value, staticmethod | classmethod):
            return (value.__func__,)
        if isinstance(value, property):
            return (value.fget,)
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, dict | list | set | deque | bytearray | tuple | frozenset):
            return [*self._contents(value), *(self._attributes(value) if self._is_own(type(value)) else ())]
        if isinstance(value, types.ModuleType | Enum | np.generic | np.ufunc | np.dtype) or self._native(value):
            return ()
        if isinstance(value, Iterator | io.IOBase):
            self.complete = False
        elif is_tokenizer(value):
            return self._tokenizer(value)
        elif self._is_own(type(value)) or type(value).__name__ in ("SimpleNamespace", "Namespace"):
            self.complete &= all(self._is_own(base) or _is_plain(base) for base in type(value).__mro__[1:])
            return self._attributes(value)
        elif hasattr(value, "cache_info"):
            return (value.__wrapped__,)
        elif type(value) is not object and _package_of(type(value)) not in _STEADY_PACKAGES:
            self.complete = False
        return ()

    def _function(self, function: types.FunctionType) -> Iterator[object]:
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # the variable is not assigned yet
                self._keep(cell, "cell_contents")
                yield cell.cell_contents
        if is_library(function.__code__.co_filename) and _package_of(function) != self._package:
            return
        yield from (function.__defaults__, function.__kwdefaults__, vars(function))
        names, spaces = _names(function.__code__), [function.__globals__]
        self.names_a_device |= bool(_DEVICE.search(repr((names, function.__code__.co_consts))))
        for space in spaces:
            self._undo.append(functools.partial(_rebind, space, {name: space.get(name, _ABSENT) for name in names}))
            for value in [space[name] for name in names if name in space and not name.startswith("__")]:
                if not isinstance(value, types.ModuleType):
                    yield value
                elif self._is_own(value) and not any(vars(value) is known for known in spaces):
                    spaces.append(vars(value))

    def _class(self, kind: type) -> Iterator[object]:
        if not self._is_own(kind) or issubclass(kind, Enum):
            return
        yield from kind.__bases__
        for name, value in vars(kind).items():
            if isinstance(value, types.FunctionType) or not name.startswith(("__", "_abc")):
                self._undo.append(functools.partial(_reassign, kind, name, value))
                if not isinstance(value, types.MemberDescriptorType):
                    yield value

    def _attributes(self, value: object) -> Iterator[object]:
        yield from (type(value), getattr(value, "__dict__", None))
        for kind in type(value).__mro__:
            for slot in vars(kind).values() if self._is_own(kind) else ():
                if isinstance(slot, types.MemberDescriptorType) and hasattr(value, slot.__name__):
                    self._undo.append(functools.partial(slot.__set__, value, slot.__get__(value)))
                    yield slot.__get__(value)

    def _contents(self, container: Any) -> list[object]:
        before = dict(container) if isinstance(container, dict) else list(container)
        if not isinstance(container, tuple | frozenset):
            self._undo.append(functools.partial(_refill, container, before))
        return list(before.values()) if isinstance(before, dict) else before

    def _tokenizer(self, tokenizer: object) -> Iterator[object]:
        """Its caches count in the fingerprint. One level is enough, and spares a walk through the vocabulary."""
        for part in self._contents(vars(tokenizer)):
            if isinstance(part, dict):
                self._contents(part)
            elif is_tokenizer(part) or _package_of(type(part)) == "tokenizers":
                yield part

    def _native(self, value: Any) -> bool:
        """Record state that lives outside Python's attributes. False if `value` is not of a known kind."""
        if isinstance(value, random.SystemRandom):
            return True
        if isinstance(value, random.Random):
            self._undo.append(functools.partial(value.setstate, value.getstate()))
        elif isinstance(value, np.random.RandomState):
            self._undo.append(functools.partial(value.set_state, value.get_state(legacy=False)))
        elif isinstance(value, np.random.Generator):
            self._keep(value.bit_generator, "state")
        elif isinstance(value, np.ndarray) and value.nbytes <= _LARGEST_ARRAY and not isinstance(value, np.memmap):
            if value.flags.writeable:
                self._undo.append(functools.partial(np.copyto, value, value.copy()))
        elif _package_of(type(value)) == "tokenizers" and hasattr(value, "no_truncation"):
            self._undo.append(functools.partial(_reset_backend, value, value.truncation, value.padding))
            if hasattr(value, "encode_special_tokens"):
                self._keep(value, "encode_special_tokens")
        else:
            return False
        return True

    def _keep(self, owner: object, name: str) -> None:
        self._undo.append(functools.partial(setattr, owner, name, getattr(owner, name)))

    def _is_own(self, value: type | types.ModuleType) -> bool:
        name = value.__name__ if isinstance(value, types.ModuleType) else value.__module__
        if name == "__main__" or name not in sys.modules or name.partition(".")[0] == self._package:
            return True
        return not is_library(getattr(sys.modules[name], "__file__", None) or "<frozen")


def _package_of(value: object) -> str:
    module = getattr(value, "__module__", None)  # On Cython's function type it is a descriptor.
    return module.partition(".")[0] if module and isinstance(module, str) else "builtins"


def _is_plain(base: type) -> bool:
    return base is object or _package_of(base) in ("abc", "typing")


def _names(code: types.CodeType) -> set[str]:
    inner = (_names(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return set(code.co_names).union(*inner)


def _rebind(space: dict[str, Any], before: dict[str, Any]) -> None:
    for name, value in before.items():
        if value is not _ABSENT:
            space[name] = value
        elif not isinstance(space.get(name), types.ModuleType):
            space.pop(name, None)


def _reassign(kind: type, name: str, value: object) -> None:
    if vars(kind).get(name) is not value:
        setattr(kind, name, value)


def _refill(container: Any, before: Any) -> None:
    now, then = (container.values(), before.values()) if isinstance(before, dict) else (container, before)
    if len(container) == len(before) and all(map(operator.is_, [*container, *now], [*before, *then])):
        return
    container.clear()
    if isinstance(before, dict):
        for key, value in before.items():  # a Counter's update() would add
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(before)


def _reset_backend(backend: Any, truncation: dict[str, Any] | None, padding: dict[str, Any] | None) -> None:
    if backend.truncation != truncation:
        backend.enable_truncation(**truncation) if truncation else backend.no_truncation()
    if backend.padding != padding:
        backend.enable_padding(**padding) if padding else backend.no_padding()
