"""Findings in axolotl's terms: its YAML keys in the help, and the rows as the user's files number them."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from tokguard.config import GuardConfig
from tokguard.integrations.advice import Rewordings, reworded
from tokguard.report import Finding

Numbering = Callable[[int], tuple[str, int] | None]
"""From a position among the scanned rows to the dataset and the row that it came from, if that is known."""

_LENGTH = (r"raise (max_length|the length limit)", "raise `sequence_len:`")
_FILTER = (r", or remove them with dataset\.filter\(\.\.\.\)", ", or remove them")
_ROLES = (r"the roles, the answers and the masks of these rows", "the answers of these rows and `roles_to_train:`")
_COLLATOR = (r"remove data_collator=.*", "check the collator, if another plugin supplies it")
_REWORDINGS: Rewordings = {
    "token-flags": [(r"call tokguard\.fix_tokenizer.*", "leave `repair` on, and run `axolotl preprocess` again")],
    "token-missing": [
        (r"^.*tokenizer\.(\w+_token)\b.*", r"name a token that the model knows: `special_tokens: {\1: ...}`")
    ],
    "token-split": [(r"tokenizer\.add_tokens\((\[.*\]), special_tokens=True\).*", r"`tokens: \1`")],
    "pipeline-mismatch": [(r"load it with (\w+)\.from_pretrained\(\.\.\.\)", r"set `tokenizer_type: \1`")],
    "bad-columns": [
        (r"there is no `(.*?)`, .*", r"there is no `\1` column"),
        (
            r"name the column of text .*",
            "rename a column, or name it with `field_messages:` (chat_template) or `field:` (completion)",
        ),
    ],
    "bad-row": [_FILTER],
    "empty-content": [_FILTER],
    "rows-dropped": [_LENGTH, _ROLES],
    "no-targets": [_LENGTH, _ROLES],
    "truncated": [_LENGTH],
    "collator-error": [_COLLATOR],
    "mask-ignored": [_COLLATOR],
    "padding-trained": [_COLLATOR],
    "stop-not-trained": [
        _COLLATOR,
        (r"include (\S+) in the mask.*", r'set `eot_tokens: ["\1"]`, and leave `train_on_eos:` at `turn`'),
        (r"append (\S+) to each row when you tokenize it", r"end each answer with \1, in the template or in the rows"),
    ],
    "token-untrained": [(r'LoraConfig\(modules_to_save=\["(.*)", "(.*)"\]\)', r"`lora_modules_to_save: [\1, \2]`")],
    "stop-not-configured": [(r"set tokenizer\.eos_token = (.*), and add .*", r"set `special_tokens: {eos_token: \1}`")],
}
_ROW_LABEL = re.compile(r"row (\d+)(.*)")


class AxolotlConfig(GuardConfig):
    """For the user's own rows, whose numbers are right as they are."""

    def _retold(self, finding: Finding) -> Finding:
        return reworded(finding, _REWORDINGS)


class PreparedConfig(AxolotlConfig):
    """For rows that axolotl has merged, shuffled and filtered."""

    _numberings: dict[str | None, Numbering] = {}  # noqa: RUF012 (pydantic copies it for each instance)

    _longest: int = 0

    def note_longest(self, length: int) -> None:
        """The length of a row before axolotl cut it."""
        self._longest = max(self._longest, length)

    def number(self, where: str | None, numbering: Numbering) -> None:
        self._numberings[where] = numbering

    def _retold(self, finding: Finding) -> Finding:
        locate = self._numberings.get(finding.where, lambda position: None)
        by_dataset: dict[str, list[int]] = defaultdict(list)
        for dataset, row in filter(None, map(locate, finding.rows)):
            by_dataset[dataset].append(row)
        first, *others = by_dataset or [""]
        places = [("rows of", first)] * bool(first)
        places += [("also in", f"{name}: {', '.join(map(str, by_dataset[name][:8]))}") for name in others]
        if self._longest:
            advice = finding.help.replace("raise the length limit", f"raise max_length to {self._longest:,}")
            finding = replace(finding, help=advice)
        return replace(
            super()._retold(finding),
            rows=tuple(by_dataset[first]),
            details=(*places, *finding.details),
            excerpts=tuple((_relabelled(label, locate), text) for label, text in finding.excerpts),
        )


def _relabelled(label: str, locate: Numbering) -> str:
    if not (match := _ROW_LABEL.fullmatch(label)):
        return label
    place = locate(int(match[1]))
    return f"row {place[1]}{match[2]}" if place else f"one{match[2] or ' row'}"
