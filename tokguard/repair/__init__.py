"""The only code that changes a tokenizer or writes to a checkpoint."""
