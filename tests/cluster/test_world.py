"""The host's collectives, on a number of ranks that is no power of two."""

import numpy as np

from tests.support.processes import on_ranks

ROW = np.dtype([("rank", np.int16), ("odd", bool)])


def collectives(world):
    rank = world.rank
    shared = [rank]
    return (
        world.gather("x" * rank),
        world.stack(np.array([rank, -rank])).tolist(),
        world.join(np.array([(rank, rank % 2)] * rank, ROW)).tolist(),
        world.exchange([shared, None, shared] if rank else [None] * 3),
    )


def test_each_rank_gets_the_others_values_in_order(tmp_path):
    results = on_ranks(3, {"all": (collectives, {})}, tmp_path)["all"]
    for rank, (objects, stacked, joined, exchanged) in enumerate(results):
        assert objects == ["", "x", "xx"]
        assert stacked == [[0, 0], [1, -1], [2, -2]]
        assert joined == [(1, True), (2, False), (2, False)]
        assert exchanged == ([None] * 3 if rank == 1 else [None, [1], [2]])
