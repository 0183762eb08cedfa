"""Each expert goes from its owner to the engine ranks that hold it, and no further."""

from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megarl.cluster.store import serve_store
from megarl.config.schema import Rollout
from megarl.engines.experts import EngineExperts
from megarl.models.spec import read_spec
from megarl.models.table import weight_table
from megarl.reshard.expert_exchange import ExpertExchange
from megarl.reshard.expert_plan import Holder, colocated_plan, split_plan
from megarl.reshard.expert_source import ExpertSource
from megarl.reshard.expert_weights import (
    ExpertShard,
    ExpertWeights,
    StackedExperts,
    nth_part,
    replica_shards,
)
from megarl.rollout.remote.link import Address, Link
from tests.support.families import write_family
from tests.support.processes import on_ranks
from tests.support.traffic import counting
from tests.support.training import stack

EXPERTS, HIDDEN, WIDTH = 8, 512, 64
LAYERS = (0, 2, 3)  # so that the first of two stages has one expert layer, and the second two
BUCKET = 2**19
BY_WIDTH, BY_EXPERTS = False, True
# The trainer's layout, the ranks of a replica, and how they split the experts.
CASES = {
    "EP8 to TP8": ({"ep": 8}, 8, BY_WIDTH),
    "EP8 to EP4": ({"ep": 8}, 4, BY_EXPERTS),
    "EP2 ETP2 PP2 to EP8": ({"ep": 2, "etp": 2, "pp": 2}, 8, BY_EXPERTS),
    "EP2 ETP2 TP2 to TP4": ({"ep": 2, "etp": 2, "tp": 2}, 4, BY_WIDTH),
    "EP2 to TP1": ({"ep": 2}, 1, BY_WIDTH),
    "EP1 to TP2": ({}, 2, BY_WIDTH),
}


def weights_of(layer, offset, shard):
    """A shard of a layer. Expert j has j + offset, plus a fraction that differs for each weight."""
    size = 3 * WIDTH * HIDDEN
    within = (torch.arange(size) * len(LAYERS) + LAYERS.index(layer)) / 2**19
    whole = (torch.arange(EXPERTS)[:, None] + offset + within).view(EXPERTS, 3, WIDTH, HIDDEN)
    gate, up, down = whole[list(shard.experts)][:, :, list(shard.neurons)].unbind(1)
    return StackedExperts(torch.cat([gate, up], 1), down.transpose(1, 2).contiguous())


def filled(layers, offset, shard):
    return ExpertWeights(shard, {layer: weights_of(layer, offset, shard) for layer in layers})


def holds(weights, offset):
    expected = filled(LAYERS, offset, weights.shard).layers
    return all(all(map(torch.equal, weights.layers[i], expected[i])) for i in LAYERS)


def held_bytes(weights):
    return sum(matrix.nbytes for stacked in weights.layers.values() for matrix in stacked)


def colocated(world, folder, axes, tp, by_experts):
    """Two syncs. Whether each arrived, and the bytes received over the bytes held."""
    with stack(world, folder, **axes) as s:
        layout = s.groups.layout
        settings = Rollout(tp=tp, expert_parallel=by_experts)
        engine = filled(LAYERS, -20, replica_shards(s.spec, settings)[world.rank % tp])
        stage = layout.layer_ranges(s.spec.layers)[s.groups.pp.rank()]
        own = ExpertShard(
            nth_part(EXPERTS, s.groups.ep.rank(), layout.ep),
            nth_part(WIDTH, s.groups.etp.rank(), layout.etp),
        )
        entries = {entry.parameter: entry for entry in weight_table(s.spec, layout)}
        arrived = []
        received = []
        for offset in (1, 11):
            shards = []
            for layer in set(LAYERS) & set(stage):
                names = [f"decoder.layers.{layer}.mlp.experts.{n}" for n in ("gate_and_up", "down")]
                shards += zip(map(entries.get, names), weights_of(layer, offset, own), strict=True)
            with counting(world, received):
                source = ExpertSource(shards, s.spec, s.groups, settings, BUCKET)
                list(EngineExperts(engine).load([], source.for_own_engine()))
            arrived.append(holds(engine, offset))
        return arrived, max(received) / held_bytes(engine)


def split(world, folder, by_experts):
    """Ranks 0 to 3 are a trainer at EP2 x PP2, and the others a replica."""
    stages = [(0,), (2, 3)]
    holders = tuple(
        Holder(layers, ExpertShard(nth_part(EXPERTS, ep_rank, 2), range(WIDTH)))
        for layers, ep_rank in product(stages, range(2))
    )
    replica = replica_shards(read_spec(folder, 1), Rollout(tp=4, expert_parallel=by_experts))
    plan = split_plan(holders, replica, HIDDEN, BUCKET // 8)
    store = serve_store("127.0.0.1") if world.rank == 0 else None
    port = world.from_first(lambda: store.port)
    link = Link(Address("127.0.0.1", port, "0", 5).for_experts(plan), world.rank, world.device)
    link.connect()
    exchange = ExpertExchange(plan, world.rank, torch.float32, world.device)
    is_trainer = world.rank < 4
    own = filled(holders[world.rank].layers, 1, holders[world.rank].shard) if is_trainer else None
    engine = filled(LAYERS, -20, replica[world.rank % 4])
    received = []
    with counting(world, received):
        for part, tensor in exchange.run(own, link.all_to_all):
            engine.view(part).copy_(tensor)
    return [holds(engine, 1) != is_trainer], received[0] / held_bytes(engine)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    root = tmp_path_factory.mktemp("experts")
    folder = write_family(
        root / "model", "qwen3_moe", hidden_size=HIDDEN, moe_intermediate_size=WIDTH
    )
    cases = {
        name: (colocated, {"folder": folder, "axes": axes, "tp": tp, "by_experts": by_experts})
        for name, (axes, tp, by_experts) in CASES.items()
    }
    cases["split to TP4"] = split, {"folder": folder, "by_experts": BY_WIDTH}
    cases["split to EP4"] = split, {"folder": folder, "by_experts": BY_EXPERTS}
    return on_ranks(8, cases, root)


def test_every_engine_rank_gets_its_experts_at_every_sync(results):
    for name, ranks in results.items():
        assert all(all(arrived) for arrived, _ in ranks), name


def test_no_rank_receives_much_more_than_its_engine_holds(results):
    shares = {name: [share for _, share in ranks] for name, ranks in results.items()}
    print({name: round(max(ranks), 3) for name, ranks in shares.items()})
    assert all(max(ranks) <= 1.2 for ranks in shares.values())
    # The count is real: an eighth is there already, and the rest must come over a socket.
    assert min(shares["EP8 to TP8"]) > 7 / 8
    assert min(shares["split to TP4"][4:]) > 1
    assert max(shares["split to TP4"][:4]) < 0.05  # a trainer rank relays nothing
    assert max(shares["EP1 to TP2"]) < 0.05


SIZES = st.sampled_from([1, 2, 4])


@given(SIZES, SIZES, SIZES, SIZES, st.booleans(), st.integers(1, 400))
def test_a_plan_brings_each_element_once_within_its_limit(ep, etp, pp, tp, whole, limit):
    stages = [(), (1, 2), (3,), (4, 5, 6)][-pp:]
    holders = tuple(
        Holder(layers, ExpertShard(nth_part(4, e, ep), nth_part(8, t, etp)))
        for layers, e, t in product(stages, range(ep), range(etp))
    )
    by_experts = [ExpertShard(nth_part(4, rank, tp), range(8)) for rank in range(tp)]
    by_width = [ExpertShard(range(4), nth_part(8, rank, tp)) for rank in range(tp)]
    replica = tuple(by_experts if whole else by_width)
    wanted = tuple(replica[rank % tp] for rank in range(len(holders)))
    plan = colocated_plan(holders, wanted, 3, limit)
    last = len(holders) - 1
    counts = np.zeros((7, 4, 8, 3), int)
    for round_ in (each for each in plan.rounds if each.matrix == "up"):
        received = 0
        for transfer in (each for each in plan.transfers if each.receiver == last):
            part = transfer.part(round_)
            if part:
                assert part.layer in holders[transfer.sender].layers
                assert part.shard.overlap(holders[transfer.sender].shard) == part.shard
                counts[part.layer][np.ix_(*part.shard, part.hidden)] += 1
                received += part.elements if transfer.sender != last else 0
        assert received <= limit or len(round_.hidden) == 1
    expected = np.zeros_like(counts)
    expected[np.ix_(sum(stages, ()), *replica[last % tp], range(3))] = 1
    assert (counts == expected).all()
