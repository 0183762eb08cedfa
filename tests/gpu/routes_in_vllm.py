"""`FIRST SECOND [SETTING ...]`: starts vLLM once, and prints figures on its routes as JSON."""

import json
import sys
from collections import Counter
from pathlib import Path

import torch

from megarl.cluster.world import join_world
from megarl.config.load import load_config
from megarl.models.spec import read_spec
from tests.support.routes import route_figures

MARK = "figures: "


def count_calls(counts, name, owner, method):
    original = getattr(owner, method)

    def counted(*arguments, **options):
        counts[name] += 1
        return original(*arguments, **options)

    setattr(owner, method, counted)


def main(first, second, *settings):
    with join_world() as world:
        from megarl.engines.vllm_engine import VllmEngine

        config = load_config("tiny", settings)
        spec = read_spec(Path(first), config.max_sequence_tokens)
        engine = VllmEngine(config, spec, world)
        counts = Counter({"tokens a burst": engine.tokens_per_step})
        count_calls(
            counts, "graph replays", engine._decoder._runner.cudagraph_manager, "run_fullgraph"
        )
        count_calls(counts, "cache hits", engine._routes, "_cached")
        count_calls(counts, "pre-emptions", engine._core.scheduler, "_preempt_request")
        sleeps = config.memory.engine_sleep
        figures = route_figures(engine, world, spec, [first, second], torch.bfloat16, sleeps=sleeps)
        print(MARK + json.dumps([figures, counts]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
