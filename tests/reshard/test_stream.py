"""tests/training/test_layouts.py checks the values in every layout; this, the bounds and order."""

import math
from dataclasses import replace

import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from megarl.cluster.layout import Layout
from megarl.config.schema import Model
from megarl.models.backend import choose_backend
from megarl.models.table import tensor_shapes
from megarl.reshard.buckets import plan_buckets
from tests.support.models import write_model
from tests.support.processes import on_ranks
from tests.support.training import stack

BUCKET = 24_000


@given(st.lists(st.integers(1, 50), max_size=30), st.integers(1, 80))
def test_a_bucket_is_within_its_size_or_is_one_tensor(sizes, limit):
    plan = plan_buckets(dict(enumerate(sizes)), limit)
    assert [i for bucket in plan for i in bucket] == list(range(len(sizes)))
    assert all(len(bucket) == 1 or sum(sizes[i] for i in bucket) <= limit for bucket in plan)


def watch(world, folder):
    """Bytes allocated over a whole stream, and the reductions begun as each bucket arrives."""
    with stack(world, folder, tp=2, pp=2) as s:
        from megarl.reshard.stream import stream_weights

        shards = s.load().parameters
        with torch.profiler.profile(profile_memory=True) as profile:
            for _ in stream_weights(shards, s.spec, s.groups, BUCKET):
                with torch.profiler.record_function("load"):
                    pass
        events = sorted(profile.events(), key=lambda event: event.time_range.start)
        order = [e.name for e in events if e.name in ("load", "c10d::allreduce_")]
        model = 4 * sum(map(math.prod, tensor_shapes(s.spec).values()))
        return sum(max(e.self_cpu_memory_usage, 0) for e in events), model, order


def test_two_buckets_of_memory_and_the_next_is_under_way_during_a_load(world, tmp_path):
    case = watch, {"folder": write_model(tmp_path / "model", num_hidden_layers=6)}
    for allocated, model, order in on_ranks(4, {"watch": case}, tmp_path)["watch"]:
        assert BUCKET < allocated <= 2 * BUCKET < model / 8
        loads = order.count("load")
        assert order == ["c10d::allreduce_", *["c10d::allreduce_", "load"] * (loads - 1), "load"]


def test_on_gpus_megatron_narrows_the_groups_of_the_sync(world, monkeypatch):
    choose_backend(Model(path=""), world.device)
    from megatron.core import parallel_state

    from megarl.cluster.groups import form_groups

    settings = {}  # None keeps gloo's options
    monkeypatch.setattr(
        parallel_state, "get_nccl_options", lambda name, of: settings.update({name: of.get(name)})
    )
    before = set(dist.distributed_c10d._world.pg_map)
    with form_groups(replace(world, device=torch.device("cuda")), Layout(ranks=2)):
        narrowed = {name: own for name, own in settings.items() if own}
    for group in set(dist.distributed_c10d._world.pg_map) - before:
        dist.destroy_process_group(group)
    assert narrowed == {"mp": {"max_ctas": 8}, "tp_ep_pp": {"max_ctas": 8}}
