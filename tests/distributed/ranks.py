"""One rank of a run. It plays each scenario in turn and writes what it saw to rank-N.json."""

import contextlib
import io
import json
import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from datasets import load_from_disk
from trl import SFTTrainer

from tokguard import GuardedSFTTrainer, GuardError, TokGuardCallback
from tokguard.evidence.share import Share
from tokguard.repair import writing

import kit

RANK = int(os.environ["RANK"])
SAVING = {"save_strategy": "steps", "save_steps": 1, "ddp_backend": "gloo"}


def guarded(rows, tok=None, **options):
    trainer = GuardedSFTTrainer(**kit.sft(tok or kit.tokenizer(), rows, **SAVING, **options))
    trainer.train()
    return trainer.guard_report


def sound():
    return guarded(kit.dataset(kit.chat_row), kit.set_flags(kit.tokenizer(), "<|im_end|>", rstrip=True))


def counts():
    return guarded(load_from_disk("large"), output_dir="counts", max_length=64)


def null_everywhere():
    return guarded(kit.dataset(kit.text_row, swap={20: {"text": None}}))


def null_on_one_rank():
    return guarded(kit.dataset(kit.text_row, swap={5: {"text": None}} if RANK else {}))


def formatter_fails_late():
    return guarded(
        kit.dataset(kit.text_row, 200),
        formatting_func=lambda row: row["text"].strip()[: 99 // (" 102?" not in row["text"])],
    )


def collator_fails_on_one_rank():
    return guarded(kit.dataset(kit.text_row), data_collator=(lambda rows: 1 / 0) if RANK else None)


def empty_on_one_rank():
    return guarded(kit.dataset(kit.text_row).select(range(0 if RANK else 24)))


def stream():
    return guarded(
        kit.dataset(kit.text_row, 60).to_iterable_dataset(),
        output_dir="stream",
        accelerator_config={"dispatch_batches": False},
    )


def callback():
    tok, guard = kit.tokenizer(), TokGuardCallback()
    rows = kit.dataset(lambda i: {"input_ids": [5, 6 + i, 2]}, swap={9: {"input_ids": [5, 10**6, 2]}})
    SFTTrainer(**kit.sft(tok, rows, callbacks=[guard], **SAVING)).train()


def play(scenario):
    """The spies only record; the real functions still run."""
    parts, writes, printed = [], [], io.StringIO()
    divide, write = Share.divide, writing.write
    Share.divide = lambda share, identity, scan: divide(share, identity, lambda part: parts.append(part) or scan(part))
    writing.write = lambda folder, *rest, **options: writes.append(str(folder)) or write(folder, *rest, **options)
    try:
        with contextlib.redirect_stderr(printed):
            report, error = scenario(), None
    except GuardError as raised:
        report, error = raised.report, str(raised)
    finally:
        Share.divide, writing.write = divide, write
    return {"report": report.to_json(), "error": error, "printed": printed.getvalue(), "parts": parts, "writes": writes}


if __name__ == "__main__":
    results = {name: play(globals()[name]) for name in sys.argv[1:]}
    Path(f"rank-{RANK}.json").write_text(json.dumps(results))
