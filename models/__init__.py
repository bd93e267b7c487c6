"""Reads Hugging Face model folders: their configs, checkpoints and tokenizers."""
