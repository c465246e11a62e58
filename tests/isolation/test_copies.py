"""The trial of a handler runs on a copy of its state, or not at all."""

import functools
import importlib
import sys
import threading
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from tokguard import GuardError, guarded_map
from tokguard.isolation.copies import Copies

import kit


@dataclass(slots=True)
class Slotted:
    seen: Counter = field(default_factory=Counter)

    def __call__(self):
        self.seen["calls"] += 1
        return self.seen["calls"]


class Base:
    calls = 0

    def count(self):
        Base.calls += 1
        return Base.calls


class Derived(Base):
    def count(self):
        return super().count()


def in_another_module():
    Path("helper.py").write_text("CALLS = []\ndef count():\n    CALLS.append(1)\n    return len(CALLS)\n")
    helper = importlib.machinery.SourceFileLoader("helper", "helper.py").load_module()
    return lambda: helper.count()


def decorated():
    calls = []

    @functools.singledispatch
    def count(_=None):
        calls.append(1)
        return len(calls)

    return lambda: count(0)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("make", [Slotted, lambda: Derived().count, in_another_module, decorated])
def test_calls_of_a_copy_reach_neither_the_original_nor_the_next_copy(make):
    copies = Copies(original := make())
    if copies.possible:
        assert [copy() for copy in [copies.fresh()] * 2] + [copies.fresh()()] == [1, 2, 1]
    assert original() == 1
    assert copies.possible or make is decorated


def test_another_threads_writes_during_the_trial_stay():
    done, over = [], threading.Event()

    def write():
        while not over.wait(0.001):
            done.append(len(written))
            written.append(1)

    def handler(row):
        time.sleep(0.005)
        return {"n": len(done)}

    written, writer = [], threading.Thread(target=write)
    writer.start()
    guarded_map(kit.dataset(kit.text_row, 4), handler)
    over.set()
    writer.join()
    assert done == list(range(len(written)))


def test_a_handler_without_a_copy_is_called_no_more_than_by_map():
    numbers = (number for number in range(100))
    with pytest.raises(GuardError, match="returns nothing"):
        guarded_map(kit.dataset(kit.text_row, 4), lambda row: [next(numbers), None][1])
    assert next(numbers) == 4


def test_a_copy_that_would_clean_up_after_the_original_is_not_made():
    class Cleaning:
        def __del__(self):
            pass

    assert not Copies(Cleaning()).possible


@pytest.mark.parametrize("imported", [False, True])
def test_a_module_that_a_handler_imports_inside_is_not_touched_by_a_trial(imported, monkeypatch):
    Path("tally.py").write_text("calls = []")
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.delitem(sys.modules, "tally", raising=False)
    if imported:
        importlib.import_module("tally")

    def handler(row):
        import tally

        tally.calls.append(1)
        return {"n": 1}

    guarded_map(kit.dataset(kit.text_row, 4), handler)
    assert len(sys.modules["tally"].calls) == 4
