"""What a converter, a GGUF file or a server makes of the trained tokenizer."""
