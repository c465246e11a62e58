"""Repaired flags for a host that loads its tokenizer from a folder, several times and out of a plugin's sight."""

from __future__ import annotations

import hashlib
import re
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from tokguard.evidence import Unavailable
from tokguard.evidence.folder.files import MODEL, SETTINGS, Files, Unreadable
from tokguard.evidence.folder.flag_tables import FlagTable, live_flags
from tokguard.guard.judge import Judge, shielded
from tokguard.guard.tokenizer import mend_flags
from tokguard.repair import edits
from tokguard.report import Report, merged, problems
from tokguard.upstream import axolotl


def repair_flags(cfg: Any, tokenizer: Any, judge: Judge) -> Report:
    """If a flag is unsafe, point `cfg.tokenizer_config` at a copy of the files in which it is off.

    The copy is named after its content, because axolotl keys its prepared rows on that path.
    """
    found, repaired = mend_flags(tokenizer, judge)
    report = replace(found, findings=[finding for finding in found.findings if finding.fixed] + problems(found))
    if not repaired:
        return report
    original, trouble = cfg.tokenizer_config, Report()
    with shielded(trouble, "token-flags"):
        cfg.tokenizer_config = str(_write_copy(cfg, repaired))
        if live_flags(axolotl.load_tokenizer(cfg)) == live_flags(tokenizer):
            return report
    # As with a class that sets the flags by itself. The prepared rows will show whether they do harm.
    cfg.tokenizer_config = original
    return merged([replace(report, findings=[replace(finding, fixed=False) for finding in report.findings]), trouble])


def _write_copy(cfg: Any, flags: FlagTable) -> Path:
    try:
        files = Files(axolotl.tokenizer_folder(cfg))
        files = files.edited(edits.without_flags(files, _before_overrides(files, flags, cfg.added_tokens_overrides)))
        # config.json has a say in which class loads, and that class may be in the folder.
        names = [*files.tokenizer_files, *(name for name in files.names if name == MODEL or name.endswith(".py"))]
        contents = {name: files.read(name) for name in sorted(names)}
        digest = hashlib.sha256()
        for name, content in contents.items():
            digest.update(name.encode() + hashlib.sha256(content).digest())
        # axolotl treats some tokenizers by the words in their path.
        label = re.sub(r"[^\w.-]+", "--", str(cfg.tokenizer_config)).strip(".-")[-150:]
        folder = axolotl.cache_folder(cfg, "tokguard") / f"{label}-{digest.hexdigest()[:16]}"
        if not folder.is_dir():
            _publish(folder, contents)
    except (OSError, Unreadable) as error:
        raise Unavailable(f"a repaired copy of the tokenizer could not be written: {error}") from error
    return folder


def _before_overrides(files: Files, flags: FlagTable, overrides: dict[Any, str] | None) -> FlagTable:
    """The files know a token that `added_tokens_overrides` renames by its old text."""
    listed = files.pipeline["added_tokens"].value if "added_tokens" in files.pipeline else []
    stored = {
        str(index): token["content"] for index, token in files.json(SETTINGS).get("added_tokens_decoder", {}).items()
    }
    stored |= {str(token["id"]): token["content"] for token in listed}
    old_text = {text: stored.get(str(index), text) for index, text in (overrides or {}).items()}
    return {old_text.get(token, token): names for token, names in flags.items()}


def _publish(folder: Path, contents: dict[str, bytes]) -> None:
    """Every rank writes a draft of its own, and the first rename wins."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    scratch = tempfile.mkdtemp(prefix=".draft-", dir=folder.parent)
    try:
        for name, content in contents.items():
            target = Path(scratch, "copy", name)
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(content)
        Path(scratch, "copy").rename(folder)
    except OSError:
        if not folder.is_dir():
            raise
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
