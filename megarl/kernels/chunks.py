"""How many rows the head takes at a time. The memory plan needs this without torch."""

GPU_CHUNK_LOGITS = 5 * 2**27  # 1.25 GiB in 16 bits: 4,096 rows of a 152K vocabulary
CPU_CHUNK_LOGITS = 2**24


def chunk_rows(shard_rows: int, gpu: bool, cp: int = 1) -> int:
    """A power of two. The ranks of a group must all use the same.

    CP is there to save memory, so the chunk shrinks with it, down to what is still fast.
    """
    rows = (GPU_CHUNK_LOGITS if gpu else CPU_CHUNK_LOGITS) // max(shard_rows * min(cp, 4), 1)
    return min(1 << max(rows.bit_length() - 1, 0), 16384)
