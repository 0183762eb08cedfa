"""Megatron's modules for each block. Import them only once a back end is chosen."""
