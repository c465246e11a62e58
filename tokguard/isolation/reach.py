"""Whether a dataset, formatter or collator is free of state, shown from its code without calling it."""

from __future__ import annotations

import builtins
import functools
import inspect
import os
import re
import sys
import types
from collections import OrderedDict, UserDict
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from enum import Enum
from itertools import chain
from typing import Any

import numpy as np

from tokguard.isolation import libraries
from tokguard.isolation.code import Bytecode, closure_of, is_own, package_of, read_bytecode
from tokguard.isolation.traces import without_trace
from tokguard.isolation.writes import Bindings, changed_data
from tokguard.upstream import storage
from tokguard.upstream.mapping import is_tokenizer

MOST_VALUES = 50_000_000
"""In the lists and dicts that the code reaches. Looking at so many takes about a second."""
_MOST_OBJECTS = 100_000
_ATOMS = frozenset([str, bytes, int, float, complex, bool, type(None), range, slice, type(...)])
_CONTAINERS = frozenset([list, tuple, set, frozenset, dict, OrderedDict, types.MappingProxyType])
# The special methods that reading a row never calls.
_UNCALLED = re.compile(r"__((post_)?init.*|new|del.*|set.*|getstate|reduce.*|repr|eq|hash|replace|.*annotat.*)__")
_WRITING_MODE = re.compile(r"[bt]?([wax][bt]?\+?|r[bt]?\+)[bt]?")

Bound = tuple[str, object]
"""A value, and the name that code knows it by. The name is empty where only a library holds the value."""


class Ours:
    """A wrapper of tokguard's own, which is as free of state as the user's code inside it."""

    def wrapped(self) -> Iterable[object]:
        return ()


class _State(Exception):
    pass


class Reach:
    """All that `roots` lead to through closures, globals, attributes and containers."""

    def __init__(self, *roots: object) -> None:
        self._tokenizers: list[Any] = []
        self._bindings, self._code = Bindings(), Bytecode()
        self._seen: dict[int, object] = {}
        self._holders: list[dict[str, Any]] = []
        """The attributes of the user's objects and classes, and of modules, that no code has named yet."""
        self._values = 0
        self._unset: set[str] = set()
        self._has_paths = False
        self.state: str | None = None
        """Why the roots were not shown to be free of state."""
        self.holds_iterator = False
        try:
            self._walk([("", root) for root in roots])
            self._require_no_writes()
            if later := self._unset & self._code.dereferences:
                raise _State(f"`{min(later)}` is yet to be set")
        except _State as found:
            self.state = str(found)
        except Exception as error:  # Looking at an object can run its code, and another thread can change it.
            self.state = f"looking at it raises {type(error).__name__}"

    @property
    def names(self) -> set[str]:
        """The globals, attributes and closures that the user's code reads."""
        return self._code.names | self._code.dereferences

    def run_ahead(self) -> AbstractContextManager[None]:
        return without_trace(*self._tokenizers)

    def _walk(self, waiting: list[Bound]) -> None:
        while waiting:
            name, value = waiting.pop()
            self._bind(name, value)
            if type(value) not in _ATOMS and id(value) not in self._seen:
                self._seen[id(value)] = value
                waiting.extend(self._behind(value))
            if len(self._seen) > _MOST_OBJECTS:
                raise _State("it holds too many objects to look at")
            if not waiting:
                waiting.extend(self._newly_named())

    def _newly_named(self) -> Iterator[Bound]:
        for holder in self._holders:
            # With getattr, any attribute may be meant.
            for name in list(holder) if "getattr" in self._code.globals else holder.keys() & self._code.names:
                value = holder.pop(name)
                if not name.startswith("__") or name in self._code.names:
                    yield name, value

    def _bind(self, name: str, value: Any) -> None:
        self._has_paths |= isinstance(value, os.PathLike) or (
            isinstance(value, type | types.ModuleType) and package_of(value) == "pathlib"
        )
        if isinstance(value, str | os.PathLike):
            self._code.texts.add(str(value))
        elif name and value is None:
            self._unset.add(name)
        elif name and type(value) is list and not value:
            raise _State(f"`{name}` is an empty list that something may fill")
        elif name:
            self._bindings.add(name, value)

    def _behind(self, value: Any) -> Iterable[Bound]:
        kind = type(value)
        if kind in _CONTAINERS:
            return self._contents(value)
        if kind is types.FunctionType and is_own(value):
            return self._function(value)
        if issubclass(kind, Ours):
            return [("", part) for part in value.wrapped()]
        if callable(value) and (parts := _parts_of_callable(value)) is not None:
            return parts
        if isinstance(value, property | functools.cached_property | staticmethod | classmethod):
            return _parts_of_descriptor(value)
        if isinstance(value, types.ModuleType):
            if is_own(value) or not libraries.only_computes(value):
                self._holders.append(dict(vars(value)))
            return ()
        if isinstance(value, type) and is_own(value) and not issubclass(value, Enum | tuple | BaseException):
            return chain(self._class(value, every=False), [("", vars(value).get("__init__"))])
        if isinstance(value, type | np.ufunc) or inspect.isroutine(value):
            return _library_code(value)
        return self._instance(value)

    def _instance(self, value: Any) -> Iterable[Bound]:
        kind = type(value)
        if is_tokenizer(value) or (package_of(kind), kind.__name__) == ("tokenizers", "Tokenizer"):
            self._tokenizers.append(value)
            return ()
        if libraries.is_array(value):
            return self._contents(libraries.objects_in(value))
        if isinstance(value, Enum | np.generic | np.dtype | types.MemberDescriptorType):
            return ()
        if kind.__name__ == "BatchEncoding" and isinstance(value, UserDict):
            return [("", value.data)]
        if isinstance(value, tuple):
            return [("", tuple(value))]
        if is_own(kind) or kind.__name__ in ("SimpleNamespace", "Namespace"):
            return self._object(value)
        if libraries.passes_rows_on(kind):
            return self._held_by_library(value)
        if any(
            base.__name__ == "TrainingArguments" for base in kind.__mro__
        ):  # TRL's own steps read their limit there.
            return ()
        if package_of(kind) in libraries.STEADY and not isinstance(value, Iterator):
            return ()
        if (package_of(kind), kind.__name__) in (("torch", "dtype"), ("builtins", "object")) or _is_cpu(value):
            return ()
        self.holds_iterator = isinstance(value, Iterator) or "Queue" in kind.__name__
        raise _State(f"it holds a {kind.__name__}")

    def _function(self, function: types.FunctionType) -> Iterator[Bound]:
        code = read_bytecode(function.__code__)
        if code.assigns:
            raise _State(f"`{function.__name__}` sets `{min(code.assigns)}`")
        if effect := libraries.effect_among(code.names):
            raise _State(f"`{function.__name__}` uses `{effect}`")
        self._bindings.functions.append(function)
        self._code.names |= code.names
        self._code.globals |= code.globals
        self._code.texts |= code.texts
        self._code.dereferences |= code.dereferences
        closure = dict(closure_of(function))
        undefined = code.globals - function.__globals__.keys() - vars(builtins).keys()
        undefined |= (code.imports - sys.modules.keys()) | (set(function.__code__.co_freevars) - closure.keys())
        if undefined:
            raise _State(f"`{min(undefined)}` is not defined yet")
        closure.pop("__class__", None)  # For super(). The bases are reached through the object.
        yield from closure.items()
        yield from ((name, function.__globals__[name]) for name in code.globals & function.__globals__.keys())
        yield from ((name, sys.modules[name]) for name in code.imports)
        yield from ((name, vars(function)[name]) for name in code.names & vars(function).keys())
        parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
        yield from ((one.name, one.default) for one in parameters if one.default is not one.empty)

    def _object(self, value: Any) -> Iterator[Bound]:
        bases = [base for base in type(value).__mro__[1:] if not is_own(base) and not libraries.is_bare_base(base)]
        if unknown := [base for base in bases if not libraries.passes_rows_on(base)]:
            raise _State(f"it holds a {unknown[0].__name__}")
        # A library's base class may call any method, and use any attribute.
        yield from self._class(type(value), every=bool(bases))
        if bases:
            yield from self._held_by_library(value)
        slots = [name for name, slot in inspect.getmembers(type(value), inspect.ismemberdescriptor) if name[:2] != "__"]
        self._holders.append({name: getattr(value, name, None) for name in slots} | getattr(value, "__dict__", {}))

    def _class(self, kind: type, *, every: bool) -> Iterator[Bound]:
        for base in filter(is_own, kind.__mro__):
            self._holders.append(dict(vars(base)))
            for name, member in vars(base).items():
                called = every or name.startswith("__")
                if called and inspect.isroutine(member) and not _UNCALLED.fullmatch(name):
                    yield "", member

    def _held_by_library(self, holder: Any) -> Iterator[Bound]:
        if getattr(holder, "seed", None) is not None:
            raise _State(f"{type(holder).__name__} has a generator of its own")
        for name, value in storage.parts_of(holder).items():
            if name in ("fn_kwargs", "kwargs", "gen_kwargs") and isinstance(value, dict):
                for key, item in value.items():
                    self._bindings.add(key, item)
                    yield "", item
            elif name not in ("model", "logger"):  # A collator asks a model only for the decoder's first id.
                yield "", value

    def _contents(self, container: Any) -> Iterator[Bound]:
        """Level by level, since rows in memory hold millions of numbers."""
        level = [container]
        while level:
            level = [part.values() if hasattr(part, "values") else part for part in level]
            self._values += sum(map(len, level))
            if self._values > MOST_VALUES:
                raise _State(f"it holds more than {MOST_VALUES:,} values")
            kinds = set(map(type, chain.from_iterable(level))) - _ATOMS
            inner = {id(item): item for item in chain.from_iterable(level) if type(item) in kinds} if kinds else {}
            level = []
            for item in inner.values():
                if type(item) in _CONTAINERS:
                    level.append(item)
                elif type(item).__name__ == "BatchEncoding" and not is_own(type(item)):
                    level.append(item.data)
                elif libraries.is_array(item):
                    level.append(libraries.objects_in(item))
                else:
                    yield "", item

    def _require_no_writes(self) -> None:
        if self._has_paths and (moving := self._code.names & libraries.PATH_EFFECTS):
            raise _State(f"it may `{min(moving)}` a file")
        if {"open", "read_text", "read_bytes"} & self._code.names:
            for text in self._code.texts:
                if _WRITING_MODE.fullmatch(text):
                    raise _State("it opens a file for writing")
                if os.path.exists(text) and not os.path.isfile(text) and not os.path.isdir(text):
                    raise _State("it reads from a pipe or a device")
        if change := changed_data(self._bindings):
            raise _State(change)


def _parts_of_callable(value: Any) -> list[Bound] | None:
    if isinstance(value, functools.partial):
        leading = list(inspect.signature(value.func).parameters) if value.args else []
        named = zip([*leading, *leading[-1:] * len(value.args)], value.args, strict=False)
        # What a library's function is given to call, the host calls.
        hosted = isinstance(value.func, types.FunctionType) and not is_own(value.func)
        given = [("" if hosted and callable(item) else name, item) for name, item in named]
        return [("", value.func), *given, *value.keywords.items()]
    if isinstance(value, types.MethodType) and isinstance(value.__self__, Ours):
        return [("", value.__self__)]
    if isinstance(value, types.MethodType) and is_own(value.__func__):  # type: ignore[arg-type]
        return [("", value.__self__), ("", value.__func__)]
    owner = getattr(value, "__self__", None) if isinstance(value, types.MethodType | types.BuiltinMethodType) else None
    if isinstance(value, types.MethodWrapperType) or type(owner) in _CONTAINERS:
        raise _State(f"it holds the method `{value.__name__}` of a {type(value.__self__).__name__}")
    if owner is not None and not isinstance(owner, types.ModuleType) and type(owner).__name__ != "PyCapsule":
        if libraries.effect_among([value.__name__]):
            raise _State(f"it uses `{value.__name__}`")
        return [("", owner)]
    if (
        isinstance(value, types.MethodDescriptorType | types.WrapperDescriptorType)
        and value.__objclass__ in _CONTAINERS
    ):
        raise _State(f"it holds the method `{value.__name__}` of {value.__objclass__.__name__}")
    if not isinstance(value, functools._lru_cache_wrapper):
        return None
    if isinstance(value.__wrapped__, types.FunctionType) and not is_own(value.__wrapped__):
        return [("", value.__wrapped__)]
    raise _State(f"`{value.__wrapped__.__name__}` keeps its results")


def _parts_of_descriptor(value: Any) -> list[Bound]:
    if isinstance(value, functools.cached_property):
        raise _State(f"`{value.attrname}` is set on first use")
    return [("", value.fget if isinstance(value, property) else value.__func__)]


def _library_code(value: Any) -> Iterator[Bound]:
    """A library's function or class. A decorator's or a host's function may hold the user's."""
    ours = package_of(value) == "tokguard" or (isinstance(value, type) and is_own(value))
    if not ours and not isinstance(value, np.ufunc) and not libraries.only_computes(value):
        raise _State(f"it uses `{getattr(value, '__name__', value)}`")
    if isinstance(value, types.FunctionType) and package_of(value) not in ("torch", "numpy", "pandas"):
        yield from (("", held) for _, held in closure_of(value))
    elif hasattr(value, "__wrapped__") and isinstance(value.__wrapped__, types.FunctionType):
        yield "", value.__wrapped__


def _is_cpu(value: Any) -> bool:
    return package_of(type(value)) == "torch" and type(value).__name__ == "device" and value.type == "cpu"
