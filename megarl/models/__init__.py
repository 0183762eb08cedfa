"""Hugging Face folders as Megatron models."""
