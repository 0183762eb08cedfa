import numpy as np

from megarl.engines.route_log import Passes, RouteLog

BLOCK = 4


def run(log, stamp, requests, passes=1, admitted=()):
    """`requests` maps an id to its blocks, first position and tokens in each pass.

    A token's routes are its position and `stamp`.
    """
    positions = [np.arange(start, start + count) for _, start, count in requests.values()]
    slots = []
    for step in range(passes):
        pairs = zip(requests.values(), positions, strict=True)
        slots.append(
            [b[p // BLOCK] * BLOCK + p % BLOCK for (b, *_), ps in pairs for p in ps + step]
        )
    places = np.concatenate(positions) + np.arange(passes)[:, None]
    routes = np.stack([places, np.full_like(places, stamp)], -1)[:, :, None].astype(np.uint8)
    bounds = np.cumsum([0, *map(len, positions)])
    starts = [start for _, start, _ in requests.values()]
    blocks = {name: requests[name][0] for name in admitted}
    log.add(Passes(list(requests), starts, bounds, routes, np.array(slots), blocks))


def stamps(routes, first=0):
    assert routes[:, 0, 0].tolist() == list(range(first, first + len(routes)))
    return routes[:, 0, 1].tolist()


def test_routes_follow_a_request_through_the_cache_bursts_and_preemption():
    log = RouteLog(8, BLOCK, (1, 2), np.uint8)
    # b finds the block that a fills in the same pass.
    run(log, 1, {"b": ([5, 1, 7], 4, 2), "a": ([5, 2, 3], 0, 6)}, admitted="ab")
    run(log, 2, {"a": ([5, 2, 3], 6, 1), "b": ([5, 1, 7], 6, 1)}, passes=3)
    assert stamps(log.take("a", 7)) == [1] * 6 + [2]  # it ended inside the burst
    log.forget("a")
    assert stamps(log.take("b", 8)) == [1] * 6 + [2, 2]

    # b is pre-empted, and computed again in two chunks, in other blocks.
    run(log, 3, {"b": ([6, 4, 0], 0, 5)}, admitted="b")
    run(log, 4, {"b": ([6, 4, 0], 5, 5)})
    assert stamps(log.take("b", 10), first=8) == [2, 4]

    # A later turn finds generated tokens too. Block 1 has been given out again meanwhile.
    run(log, 5, {"c": ([1], 0, 4), "a": ([5, 2, 3], 8, 1)}, admitted="ac")
    assert stamps(log.take("a", 9)) == [1] * 6 + [2, 2, 5]
    assert stamps(log.take("c", 4)) == [5] * 4
