"""How a reward function handles the conversations that it is given."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, SupportsIndex

OPENED = "opened"


class _Conversation(list[Any]):
    """A list that notes what is done with it. It pickles and copies as a plain one."""

    def __init__(self, turns: list[Any], uses: set[str]) -> None:
        super().__init__(turns)
        self._uses = uses

    def __contains__(self, item: object) -> bool:
        self._uses.add("in" if isinstance(item, str) else OPENED)
        return super().__contains__(item)

    def __eq__(self, other: object) -> bool:
        self._uses.add("==" if isinstance(other, str) else OPENED)
        return super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        self._uses.add("==" if isinstance(other, str) else OPENED)
        return super().__ne__(other)

    def count(self, value: Any) -> int:
        self._uses.add("count" if isinstance(value, str) else OPENED)
        return super().count(value)

    def __len__(self) -> int:
        self._uses.add("len")
        return super().__len__()

    def __bool__(self) -> bool:
        return super().__len__() > 0

    def __getitem__(self, index: Any) -> Any:
        self._uses.add(OPENED)
        return super().__getitem__(index)

    def __iter__(self) -> Iterator[Any]:
        self._uses.add(OPENED)
        return super().__iter__()

    def __reversed__(self) -> Iterator[Any]:
        self._uses.add(OPENED)
        return super().__reversed__()

    def __add__(self, other: list[Any]) -> list[Any]:
        return [*self] + other  # noqa: RUF005  A string must fail here, as it would with a plain list.

    def __radd__(self, other: list[Any]) -> list[Any]:
        return other + [*self]  # noqa: RUF005

    def __repr__(self) -> str:
        return repr([*self])

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return list, ([*self],)


@contextmanager
def noting(completions: list[Any], uses: set[str]) -> Iterator[dict[str, Any]]:
    """The argument `completions`, with stand-ins. What the block changes in them is carried over."""
    given = [_Conversation(turns, uses) for turns in completions]
    originals = {id(stand_in): (stand_in, turns) for stand_in, turns in zip(given, completions, strict=True)}
    yield {"completions": given}
    for stand_in, turns in originals.values():
        turns[:] = list.__iter__(stand_in)
    completions[:] = [originals[id(item)][1] if id(item) in originals else item for item in given]
