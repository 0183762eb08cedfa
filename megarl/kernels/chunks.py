"""How many rows the head takes at a time. The memory plan needs this without torch."""

GPU_CHUNK_LOGITS = 5 * 2**27  # 1.25 GiB in 16 bits: 4,096 rows of a 152K vocabulary
CPU_CHUNK_LOGITS = 2**24
_MAX_ROWS = 16384
_MAX_CP_DIVISOR = 4  # smaller chunks than this gives are slow


def chunk_rows(shard_rows: int, gpu: bool, cp: int = 1) -> int:
    """The tokens in a chunk, a power of two, for a weight with `shard_rows` vocabulary rows.

    The ranks of a group must all use the same. CP is there to save memory, so it shrinks the chunk.
    """
    logits = GPU_CHUNK_LOGITS if gpu else CPU_CHUNK_LOGITS
    rows = logits // max(shard_rows * min(cp, _MAX_CP_DIVISOR), 1)
    power_of_two = 1 << max(rows.bit_length() - 1, 0)
    return min(power_of_two, _MAX_ROWS)
