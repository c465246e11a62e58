"""Findings in the terms of fms-hf-tuning."""

from __future__ import annotations

from dataclasses import replace

from tokguard.config import GuardConfig
from tokguard.integrations.advice import Rewordings, reworded
from tokguard.report import Finding

_LENGTH = (r"raise (max_length|the length limit)", "raise --max_seq_length")
_FILTER = (r", or remove them with dataset\.filter\(\.\.\.\)", ", or remove them")
_REWORDINGS: Rewordings = {
    "handler-not-batched": [("remove batched=True", "declare the DataHandler with allows_batching=False")],
    "handler-needs-batch": [("pass batched=True", "declare allows_batching=True, and do not set `batched: false`")],
    "empty-batch": [(r"dataset\.filter\(\.\.\.\)", "a FILTER handler")],
    "token-flags": [(r"call tokguard\.fix_tokenizer.*", "leave `repair` on, and tokenize the data again")],
    "bad-row": [_FILTER],
    "empty-content": [_FILTER],
    "rows-collapsed": [_LENGTH],
    "rows-dropped": [_LENGTH],
    "truncated": [_LENGTH],
    "no-targets": [
        _LENGTH,
        (r"the marker which DataCollatorForCompletionOnlyLM looks for", "the text of --response_template"),
    ],
    "token-split": [(r"tokenizer\.add_tokens\(\[(.*)\], special_tokens=True\).*", r"--add_special_tokens \1")],
    "stop-not-trained": [
        (r"remove data_collator=.*", "give the tokenizer a pad token of its own, or drop --tokenizer_name_or_path"),
        (
            r"append (\S+) to each row when you tokenize it",
            r"end the template with {{ eos_token }}, or the text with \1",
        ),
    ],
    "token-untrained": [(r'LoraConfig\(modules_to_save=\["(.*)", "(.*)"\]\)', r"--modules_to_save \1 \2")],
}


class FmsConfig(GuardConfig):
    _place: str | None = None
    _lifts: bool = True

    def within(self, place: str, *, lifts: bool = True) -> FmsConfig:
        """For one handler's input. `lifts` is false for a filter, which `per_row` cannot wrap."""
        placed = self.model_copy()
        placed._place, placed._lifts = place, lifts
        return placed

    def _retold(self, finding: Finding) -> Finding:
        finding = replace(reworded(finding, _REWORDINGS), where=finding.where or self._place)
        return finding if self._lifts else replace(finding, help=finding.help.partition(", or wrap the handler")[0])
