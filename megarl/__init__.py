"""Reinforcement learning for language models, on Megatron-core and vLLM."""

__version__ = "0.1.0.dev0"
