"""The maths: pure functions that know nothing of Megatron or of ranks."""
