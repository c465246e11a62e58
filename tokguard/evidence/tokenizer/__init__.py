"""A tokenizer: its flags, special tokens, round trips and chat template."""
