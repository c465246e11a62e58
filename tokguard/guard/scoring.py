"""One call of each reward function, watched as the trainer makes it."""

from __future__ import annotations

import inspect
import numbers
import traceback
from collections.abc import Callable, Iterator, Sized
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from tokguard.evidence.handlers.fault import HandlerFault, type_name
from tokguard.evidence.rewards.generation import Reward, RewardFailure
from tokguard.evidence.rewards.reading import noting
from tokguard.evidence.rewards.wording import Wording, wording_of
from tokguard.guard.judge import shielded
from tokguard.report import Report
from tokguard.text import counted
from tokguard.upstream import online


@dataclass
class RewardCall:
    """Stands in for a reward function during one batch. It only records."""

    function: Any
    first: bool
    """In the run's first batch, it also notes how conversations are read."""
    given: dict[str, Any] = field(default_factory=dict)
    returned: Any = ...
    error: Exception | None = None
    uses: set[str] = field(default_factory=set)
    wording: Wording = field(default_factory=Wording)

    def stand_in(self) -> Callable[..., Any]:
        if self.first:
            with shielded(Report()):
                self.wording = wording_of(self.function)
        return self._awaited if online.is_async(self.function) else self._called

    def _called(self, **given: Any) -> Any:
        try:
            with self._completions(given) as completions:
                self.returned = self.function(**given | completions)
        except Exception as error:
            if self._may_be_our_doing(error):
                return self._called(**given)
            raise
        return self.returned

    async def _awaited(self, **given: Any) -> Any:
        try:
            with self._completions(given) as completions:
                self.returned = await self.function(**given | completions)
        except Exception as error:
            if self._may_be_our_doing(error):
                return await self._awaited(**given)
            raise
        return self.returned

    def _completions(self, given: dict[str, Any]) -> AbstractContextManager[dict[str, Any]]:
        """A function that names a message's content knows what it is given, and gets the very lists."""
        self.given, completions = given, given.get("completions")
        knows = self.wording.mentions("content") or self.wording.names & {"type", "__class__"}
        self.first &= not knows and type(completions) is list and all(type(chat) is list for chat in completions)
        return noting(given["completions"], self.uses) if self.first else nullcontext({})

    def _may_be_our_doing(self, error: Exception) -> bool:
        """A library may refuse a subclass of list. The run would end here anyway, so it is tried with plain ones."""
        noted, self.first, self.error = self.first, False, None if self.first else error
        self.uses.clear()
        return noted

    def reward(self, scores: list[float]) -> Reward:
        return Reward(self.function, self.wording, self.uses, scores)

    def failure(self) -> RewardFailure | None:
        count = len(self.given.get("completions", ()))
        chats = bool(count) and not isinstance(self.given["completions"][0], str)
        if self.error:
            return self._with_its_signature(
                RewardFailure(HandlerFault("raises", self.function, error=self.error), count, chats)
            )
        if self.returned is ... or isinstance(self.returned, Iterator):
            return None
        if _is_number(self.returned):
            return RewardFailure(HandlerFault("one-value-for-batch", self.function, found="one number"), count, chats)
        found = _wrong_in(self.returned, count)
        return RewardFailure(HandlerFault("wrong-type", self.function, found=found), count, chats) if found else None

    def failing_completion(self, finish: Callable[[Any], Any]) -> int | None:
        """After the run has failed: the first on which it fails alone, in the same way. `finish` awaits a result."""
        count = len(self.given["completions"])
        for at in range(count) if self.error and self.error.__traceback__ else ():
            one = {
                name: [cell[at]] if type(cell) is list and len(cell) == count else cell
                for name, cell in self.given.items()
            }
            try:
                finish(self.function(**one))
            except Exception as error:
                if type(error) is type(self.error) and _last_line(error) == _last_line(self.error):
                    return at
        return None

    def _with_its_signature(self, failure: RewardFailure) -> RewardFailure:
        with suppress(TypeError, ValueError):
            parameters = inspect.signature(self.function).parameters.values()
            named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
            missing = [p.name for p in named if p.default is p.empty and p.name not in self.given]
            takes_all = len(named) < len(parameters) or self.given.keys() <= {p.name for p in named}
            if isinstance(self.error, KeyError) and self.error.args and _is_a_keyword(self.error):
                missing = [str(self.error.args[0])]
            columns = [name for name in self.given if name not in online.PASSED_BY_TRL[3:]]
            return replace(failure, missing=next(iter(missing), None), columns=columns, takes_any_keyword=takes_all)
        return failure


def _is_a_keyword(error: KeyError) -> bool:
    line = traceback.extract_tb(error.__traceback__)[-1].line or ""
    return any(f"kwargs[{quote}{error.args[0]}{quote}]" in line for quote in "'\"")


def _last_line(error: BaseException | None) -> tuple[str, int | None]:
    last = traceback.extract_tb(error.__traceback__ if error else None)[-1]
    return last.filename, last.lineno


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Number) or getattr(value, "ndim", None) == 0


def _wrong_in(returned: Any, count: int) -> str | None:
    if not isinstance(returned, Sized) or isinstance(returned, str | dict):
        return type_name(returned)
    if len(returned) != count:
        return counted(len(returned), "reward")
    odd = [item for item in returned if isinstance(item, str | list | tuple | dict)] if type(returned) is list else []
    return f"a list with {type_name(odd[0])} in it" if odd else None
