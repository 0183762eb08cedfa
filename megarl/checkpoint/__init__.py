"""Checkpoints that any layout loads, and their export as Hugging Face folders."""
