"""Reads a Hugging Face checkpoint, its tokenizer and a prompt template into the layers that serve them."""
