"""On four ranks: 4 query and 2 KV heads, each filled with its own number, reach vLLM at TP4."""

import sys
from pathlib import Path

import torch

from megarl.cluster.world import join_world
from megarl.config.load import load_config
from megarl.config.schema import Rollout
from tests.support.training import stack

NUMBERS = {"q_proj": [10, 11, 12, 13], "k_proj": [20, 21], "v_proj": [30, 31]}


def number_the_heads(model):
    for name, numbers in NUMBERS.items():
        weight = getattr(model.model.layers[0].self_attn, name).weight.detach()
        weight.view(len(numbers), -1).copy_(torch.tensor(numbers)[:, None])


def main(folder, *settings):
    with join_world() as world, stack(world, Path(folder), "bfloat16", tp=2, pp=2) as s:
        from megarl.engines.vllm_engine import VllmEngine
        from megarl.reshard.dense_exchange import dense_buckets
        from megarl.reshard.stream import stream_weights

        fixed = ["rollout.tp=4", "model.dtype=bfloat16", "memory.engine_sleep=false"]
        engine = VllmEngine(load_config("tiny", [*settings, *fixed]), s.spec, world)
        engine.load_weights(stream_weights(s.load().parameters, s.spec, s.groups, 20_000))
        held, r = engine._model.model.layers[0].self_attn.qkv_proj.weight, world.rank
        heads = [head.unique().tolist() for head in held.chunk(3)]
        assert heads == [[10 + r], [20 + r // 2], [30 + r // 2]], heads
        whole = s.whole(s.load().parameters)
        assert all(engine.holds(name, tensor.to(world.device)) for name, tensor in whole.items())

        for parameter in engine._model.parameters():
            parameter.data.zero_()
        cut = Rollout(engine="vllm", tp=4)
        engine.load_weights(dense_buckets(s.load().parameters, s.spec, s.groups, cut, 20_000))
        assert all(engine.holds(name, tensor.to(world.device)) for name, tensor in whole.items())
        print(f"rank {r} holds its heads", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
