"""Divides a model's tensors into buckets that travel together."""


def plan_buckets(sizes: dict[str, int], limit: int) -> list[list[str]]:
    """Cuts the names, in order, into runs whose sizes add up to at most `limit`.

    A tensor that is larger than `limit` gets a bucket of its own.
    """
    buckets: list[list[str]] = []
    room = 0
    for name, size in sizes.items():
        if not buckets or size > room:
            buckets.append([])
            room = limit
        buckets[-1].append(name)
        room -= size
    return buckets
