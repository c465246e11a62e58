"""Whether code changes the lists, dicts and arrays that outlive its call, read from its source.

Each variable gets the worst that any assignment in any of the functions gives it. That errs only toward "it may".
"""

from __future__ import annotations

import ast
import linecache
import types
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from tokguard.isolation import libraries
from tokguard.isolation.code import Bytecode, is_own, read_bytecode
from tokguard.upstream.mapping import is_tokenizer

FRESH, HOLDS_SHARED, SHARED = range(3)
"""A value is made by the call; or is a container made by the call around shared values; or outlives the call."""

_CHANGING = frozenset(
    [
        *("append", "extend", "insert", "pop", "remove", "clear", "sort", "reverse", "update", "setdefault", "popitem"),
        *("add", "discard", "move_to_end", "difference_update", "intersection_update", "fill", "put", "resize"),
    ]
)
_GIVING_FRESH = frozenset(
    [
        *("len", "str", "int", "float", "bool", "repr", "range", "isinstance", "deepcopy", "tensor", "array", "tolist"),
        *("clone", "dumps", "loads", "format", "format_map", "join", "strip", "lstrip", "rstrip", "lower", "replace"),
    ]
)
_COPYING = frozenset(["dict", "list", "set", "tuple", "sorted", "copy"])
_DISPLAYS = (ast.List, ast.Tuple, ast.Set, ast.Dict, ast.ListComp, ast.SetComp, ast.DictComp, ast.BinOp)
_Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


@dataclass
class Bindings:
    """The user's functions, and what the globals, closures and attributes that they name stand for."""

    functions: list[types.FunctionType] = field(default_factory=list)
    data: set[str] = field(default_factory=set)
    objects: set[str] = field(default_factory=set)
    """The user's objects, classes and modules. Their attributes are bound by name, like globals."""
    tokenizers: set[str] = field(default_factory=set)
    modules: set[str] = field(default_factory=set)
    code: dict[types.CodeType, set[str]] = field(default_factory=lambda: defaultdict(set))

    def add(self, name: str, value: Any) -> None:
        function = value.fget if isinstance(value, property) else getattr(value, "__func__", value)
        if isinstance(value, types.ModuleType):
            self.modules.add(name)
        if is_tokenizer(value):
            self.tokenizers.add(name)
        elif _can_change(value):
            self.data.add(name)
        elif isinstance(function, types.FunctionType) and is_own(function):
            self.code[function.__code__].add(name)
        elif is_own(value if isinstance(value, type | types.ModuleType) else type(value)) or _wraps(value):
            self.objects.add(name)


def changed_data(bindings: Bindings) -> str | None:
    """What speaks against all of the data staying as it is."""
    compiled = [read_bytecode(function.__code__) for function in bindings.functions]
    if not bindings.data or not any(map(_may_write, compiled)):
        return None
    trees: dict[_Function, set[str]] = {}
    for function in bindings.functions:
        if not (found := _source_of(function.__code__)):
            return f"the source of `{function.__name__}` is not at hand, and it may change `{min(bindings.data)}`"
        trees |= dict.fromkeys(found, bindings.code.get(function.__code__, set()))
    return _Flow(trees, bindings).change()


class _Flow:
    def __init__(self, trees: dict[_Function, set[str]], bindings: Bindings) -> None:
        """`trees` has the names by which the user's code calls each function. Those without any, the host calls."""
        self._trees, self._bindings = trees, bindings
        self._objects = bindings.objects | {"self", "cls"}
        self._levels: dict[str, int] = defaultdict(int, dict.fromkeys(bindings.data | self._objects, SHARED))

    def change(self) -> str | None:
        before = None
        while before != (before := dict(self._levels)):
            for tree, names in self._trees.items():
                self._follow(tree, names)
        for tree in self._trees:
            for node in ast.walk(tree):
                if any(self._level(target) == SHARED for target in (*_changed_by(node), *self._handed_over(node))):
                    return f"`{getattr(tree, 'name', 'lambda')}` may change data that it keeps"
        return None

    def _handed_over(self, node: ast.AST) -> list[ast.expr]:
        """The arguments of a library's call whose result is not used, as in `np.add(total, 1, total)`."""
        if not isinstance(node, ast.Expr) or not isinstance(node.value, ast.Call):
            return []
        name, owner = _last_name(node.value.func), _last_name(getattr(node.value.func, "value", None))
        method = _changes(name) and owner not in self._bindings.modules
        followed = method or any(name in names for names in self._trees.values())
        return [] if followed else node.value.args

    def _follow(self, tree: _Function, names: set[str]) -> None:
        # One function of a stream is given what another yields.
        fed = any(self._result(other) for other, known in self._trees.items() if other is not tree and not known)
        for node in ast.walk(tree):
            if isinstance(node, _Function):
                if node is not tree or names or fed:
                    self._raise((arg.arg for arg in ast.walk(node.args) if isinstance(arg, ast.arg)), SHARED)
                self._raise(names if node is tree else [getattr(node, "name", "")], self._result(node))
            elif isinstance(node, ast.Assign):
                for target in node.targets:
                    self._assign(target, self._level(node.value))
            elif isinstance(node, ast.AnnAssign | ast.NamedExpr):
                self._assign(node.target, self._level(node.value))
            elif isinstance(node, ast.AugAssign):
                self._assign(node.target, min(self._level(node.value), HOLDS_SHARED))
            elif isinstance(node, ast.For | ast.AsyncFor | ast.comprehension):
                self._assign(node.target, _inside(self._level(node.iter)))
            elif isinstance(node, ast.withitem) and node.optional_vars:
                self._assign(node.optional_vars, self._level(node.context_expr))
            elif isinstance(node, ast.MatchAs | ast.MatchStar):
                self._raise([node.name or ""], SHARED)
            elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and _changes(node.func.attr):
                self._assign(node.func.value, min(self._worst([*node.args, *node.keywords]), HOLDS_SHARED))

    def _assign(self, target: ast.expr, level: int) -> None:
        if isinstance(target, ast.Name):
            self._raise([target.id], level)
        elif isinstance(target, ast.Tuple | ast.List):
            for part in target.elts:
                self._assign(part, _inside(level))
        elif isinstance(target, ast.Subscript | ast.Attribute | ast.Starred):
            self._assign(target.value, min(level, HOLDS_SHARED))

    def _raise(self, names: Iterable[str], level: int) -> None:
        for name in names:
            self._levels[name] = max(self._levels[name], level)

    def _result(self, function: _Function) -> int:
        if isinstance(function, ast.Lambda):
            return self._level(function.body)
        return self._worst(n.value for n in ast.walk(function) if isinstance(n, ast.Return | ast.Yield | ast.YieldFrom))

    def _worst(self, nodes: Iterable[ast.AST | None]) -> int:
        return max(map(self._level, nodes), default=FRESH)

    def _level(self, node: ast.AST | None) -> int:
        """For a function's name, of what it returns."""
        if node is None or isinstance(node, ast.JoinedStr | ast.Compare):
            return FRESH
        if isinstance(node, ast.Name):
            return self._levels.get(node.id, FRESH)
        if isinstance(node, ast.Attribute) and _last_name(node.value) in self._objects - self._bindings.data:
            return self._levels.get(node.attr, FRESH)
        if isinstance(node, ast.Attribute | ast.Subscript):
            return _inside(self._level(node.value))
        if isinstance(node, ast.Call):
            return self._returned(node)
        inner = self._worst(part for part in ast.iter_child_nodes(node) if not isinstance(part, ast.comprehension))
        return min(inner, HOLDS_SHARED) if isinstance(node, _DISPLAYS) else inner

    def _returned(self, call: ast.Call) -> int:
        name, owner = _last_name(call.func), _last_name(getattr(call.func, "value", None))
        if any(name in names for names in self._trees.values()):
            return max(self._levels.get(name, FRESH), self._level(call.func))
        if name in _GIVING_FRESH or {name, owner} & self._bindings.tokenizers:
            return FRESH
        given = self._worst([call.func, *call.args, *call.keywords])
        return min(given, HOLDS_SHARED) if name in _COPYING else _inside(given)


def _may_write(code: Bytecode) -> bool:
    by_name = any(map(_changes, code.names)) or bool({"inplace", "out"} & code.texts)
    return code.writes_items or code.discards_result or by_name


def _changed_by(node: ast.AST) -> Iterator[ast.expr]:
    if isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load):
        yield node.value
    elif isinstance(node, ast.AugAssign):
        text = isinstance(node.value, ast.JoinedStr) or isinstance(getattr(node.value, "value", None), str)
        if not text and isinstance(node.target, ast.Name | ast.Subscript):
            yield node.target
    elif isinstance(node, ast.Attribute) and _changes(node.attr):
        yield node.value
    elif isinstance(node, ast.Call):
        unbound = _last_name(getattr(node.func, "value", None)) in _COPYING and _changes(_last_name(node.func))
        if unbound or any(keyword.arg in ("inplace", "out") for keyword in node.keywords):
            yield from (node.func, *node.args, *(keyword.value for keyword in node.keywords))


def _changes(method: str) -> bool:
    return method in _CHANGING or (method.endswith("_") and not method.endswith("__"))  # The latter as torch has it.


def _inside(level: int) -> int:
    return SHARED if level else FRESH


def _last_name(node: ast.AST | None) -> str:
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""


def _can_change(value: Any) -> bool:
    if isinstance(value, tuple | frozenset):
        return any(_can_change(item) or is_own(type(item)) for item in value)
    mapping = isinstance(value, types.MappingProxyType) or type(value).__name__ == "BatchEncoding"
    return mapping or isinstance(value, list | dict | set) or libraries.is_array(value)


def _wraps(value: Any) -> bool:
    """A library's object through which the user's data can be had."""
    view = libraries.passes_rows_on(type(value)) and type(value).__module__.startswith("torch")
    return view or hasattr(value, "__wrapped__") or type(value).__name__ in ("SimpleNamespace", "Namespace", "partial")


def _source_of(code: types.CodeType) -> list[_Function]:
    """Each function that starts on its line, if those have all of its names. The file may have been edited since."""
    found = _functions_in("".join(linecache.getlines(code.co_filename))).get(code.co_firstlineno, [])
    parameters = list(code.co_varnames[: code.co_argcount])
    found = [tree for tree in found if [arg.arg for arg in (*tree.args.posonlyargs, *tree.args.args)] == parameters]
    words = {_last_name(node) for tree in found for node in ast.walk(tree)}
    compiled = read_bytecode(code)
    imported = any(isinstance(node, ast.Import | ast.ImportFrom) for tree in found for node in ast.walk(tree))
    return found if imported or compiled.names - {"AssertionError"} <= words else []


@lru_cache(maxsize=8)
def _functions_in(source: str) -> dict[int, list[_Function]]:
    by_line = defaultdict(list)
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, _Function):
            by_line[min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))].append(node)
    return dict(by_line)
