"""Pure functions from evidence to problems, one file for each subject.

Validating a `GuardConfig` loads these files, so they import evidence for type checking only.
"""

from tokguard.rules import checkpoint, handlers, labels, model, rows, run, tokenizer

__all__ = ["checkpoint", "handlers", "labels", "model", "rows", "run", "tokenizer"]
