"""Prompts, tokenizers, samples and packs. Nothing here knows of ranks."""
