"""Advice in the options of the command line."""

import shlex
from pathlib import Path
from typing import Any

from tokguard.rules import fixes

WORDS = {
    fixes.NAME_TEXT_COLUMN: (
        "name the columns with --text-column, --messages-column, or --prompt-column and --completion-column; "
        "or build the text with --formatter MODULE:FUNCTION"
    ),
    fixes.NAME_ANSWERS: "name the column of answers with --completion-column, or another with --text-column; "
    "for prompts alone, pass --task grpo",
    fixes.RENAME_TO_PROMPT: "rename it to `prompt`; --prompt-column NAME does that here",
    fixes.REMOVE_PROMPT: "remove `prompt`; --messages-column messages does that here",
    fixes.RENAME_TO_MESSAGES: "rename it to `messages`; --messages-column NAME does that here",
    fixes.SET_TEMPLATE: "pass --chat-template (TRL's chat_template_path), or start from the model's instruct version",
}
_NOT_REPEATED = ("model", "strict", "as_json", "html", "rows", "limit", "out", "rejects", "eval_data", "eval_split")


def words_for(chosen: dict[str, Any], more_files: list[str]) -> dict[fixes.Fix, str]:
    """With the command that cleans the rows of these very options."""
    command = ["tokguard", "clean", *([chosen["model"]] if "model" in chosen else [])]
    for name, value in chosen.items():
        values = list(value) if isinstance(value, list | tuple) else [value]
        for one in () if name in _NOT_REPEATED else values + (more_files if name == "data" else []):
            command += [f"--{name.replace('_', '-')}", *([] if one is True else [str(one)])]
    stem = Path(chosen["data"][0]).name.partition(".")[0].strip("*?") if "data" in chosen else ""
    text = shlex.join([*command, "--out", f"{stem or 'train'}-clean.jsonl"])
    return WORDS | {fixes.CLEAN: f"`{text}`".replace("{", "{{").replace("}", "}}")}
