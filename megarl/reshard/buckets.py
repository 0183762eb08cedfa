"""Which tensors travel together."""


def plan_buckets(sizes: dict[str, int], limit: int) -> list[list[str]]:
    """Names in order, at most `limit` elements together. A larger tensor is a bucket."""
    buckets: list[list[str]] = []
    room = -1
    for name, size in sizes.items():
        if size > room:
            buckets.append([])
            room = limit
        buckets[-1].append(name)
        room -= size
    return buckets
