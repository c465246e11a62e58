"""Other checkers on the same rows."""

import importlib.util
from collections.abc import Sequence

import kit
from benchmarks.start import cold_preparation, guard_cost
from benchmarks.timing import fastest, show


class Counting(Sequence):
    """Rows that remember which of them were read."""

    def __init__(self, rows):
        self.rows, self.read = rows, set()

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, position):
        row = self.rows[position]
        self.read.add(position)
        return row


def side_by_side(corpus):
    """each checker on rows of text, against TRL's cold preparation"""
    if not all(map(importlib.util.find_spec, ("trainproof", "peft_doctor"))):
        print("  skipped: trainproof and peft-doctor are not installed; `make bench` installs them")
        return
    from peft_doctor.diagnostics import diagnose_peft
    from trainproof.preflight import preflight

    cold, rows, tok = cold_preparation(corpus, "text"), corpus.rows("text"), corpus.tokenizer()
    model, records = kit.model_for(tok), rows.to_list()
    checkers = {
        "trainproof": lambda given: preflight(given, tokenizer=tok, max_len=1024, text_field="text"),
        "peft-doctor": lambda given: diagnose_peft(
            model=model, tokenizer=tok, train_dataset=given, sequence_length=1024
        ),
    }
    cost = guard_cost(rows, corpus.tokenizer)
    show("tokguard", 100 * cost / cold, "%", f"{cost:.2f} s, reads {len(rows):,} rows")
    for name, check in checkers.items():
        given = Counting(records)
        (cost,) = fastest(lambda check=check, given=given: check(given), rounds=1)
        show(name, 100 * cost / cold, "%", f"{cost:.2f} s, reads {len(given.read):,} rows")
