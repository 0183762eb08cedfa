"""The time of one token step in megarl's engine, with dummy weights, on one GPU.

    python tools/bench_decode.py 1.5B                  # a shape of tail_workload.py
    python tools/bench_decode.py DIR --rows 8 --kernels    # a model folder. Its config.json will do
    python tools/bench_decode.py 7B --set rollout.fused_decode=false
    python tools/bench_decode.py 1.5B --sweep          # its products' tiles. This starts no engine

Each row has a prompt of its own, and about `--context` tokens in the KV cache. A figure is the
median over bursts in a row, so it includes the head, the sampler and the host's work.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import decode_sweep
import numpy as np
import tail_workload
import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from megarl.cluster.world import World, join_world
from megarl.config.load import load_config
from megarl.data.sample import Key
from megarl.engines.choice import choose_engine
from megarl.engines.engine import Engine, Request, Sampling
from megarl.errors import RunError
from megarl.memory import kv_cache
from megarl.memory.hardware import GIB
from megarl.memory.workload import BURST_TOKENS, KV_BLOCK, KV_SPARE
from megarl.models.backend import choose_backend
from megarl.models.spec import read_spec
from megarl.rollout.start import start_engine

ROWS = (8, 64, 256)
CONTEXT = 1024
UNTIMED_BURSTS = 2  # a step waits for the burst before it, and the first burst warms up
BURSTS = 5  # that are timed
RESPONSE_TOKENS = (BURSTS + 5) * BURST_TOKENS  # so that no row ends before the last of them
LISTED_KERNELS = 25


def token_step_ms(
    folder: Path,
    rows: Sequence[int] = ROWS,
    settings: Sequence[str] = (),
    context: int = CONTEXT,
    kernels: bool = False,
) -> dict[int, float]:
    """The milliseconds of a token step, for each number of rows. `settings` override the config.

    vLLM keeps its memory until the process ends, so call this once in a process.
    """
    vocab = read_spec(folder, _prompt_tokens(context) + RESPONSE_TOKENS).vocab
    figures = {}
    with join_world() as world:
        engine = _start(folder, max(rows), _prompt_tokens(context), settings, world)
        for count in rows:
            figures[count] = engine_step_ms(engine, count, vocab, context, kernels)
    return figures


def engine_step_ms(
    engine: Engine, rows: int, vocab: int, context: int = CONTEXT, kernels: bool = False
) -> float:
    """The same for an engine that has started, and is idle."""
    keys = _prefill(engine, rows, _prompt_tokens(context), vocab)
    times = [_burst_step_ms(engine) for _ in range(UNTIMED_BURSTS + BURSTS)]
    if sum(len(output.ids) for output in engine.flush()) != rows * BURST_TOKENS * len(times):
        raise RunError(
            f"The engine didn't decode all {rows} rows at once. Raise memory.kv_cache_gib or "
            "rollout.vllm.max_num_seqs, or take fewer rows."
        )
    step_ms = statistics.median(times[UNTIMED_BURSTS:])
    print(f"{rows} rows: {step_ms:.3f} ms a token step", flush=True)
    if kernels:
        _list_kernels(engine)
    engine.abort(keys)
    return step_ms


def _prompt_tokens(context: int) -> int:
    """The length with which the median burst has `context` tokens behind it."""
    before_median = (2 + BURSTS // 2) * BURST_TOKENS - BURST_TOKENS // 2
    return max(context - before_median, 1)


def _start(
    folder: Path, rows: int, prompt_tokens: int, settings: Sequence[str], world: World
) -> Engine:
    """The engine that a run would choose, with a KV cache that holds all rows."""
    tokens = prompt_tokens + RESPONSE_TOKENS
    spec = read_spec(folder, tokens)
    caches = kv_cache.as_vllm_groups(spec.caches(1), KV_BLOCK)
    cache_bytes = 2 * (rows + 1) * kv_cache.whole(caches, tokens + KV_SPARE)
    own = [
        f"model.path={folder}",
        "model.dtype=bfloat16",
        f"data.max_prompt_tokens={prompt_tokens}",
        f"rollout.max_response_tokens={RESPONSE_TOKENS}",
        f"memory.kv_cache_gib={cache_bytes / GIB:.6f}",
        "memory.engine_sleep=false",
    ]
    config = load_config("tiny", [*own, *settings])
    name = choose_engine(config, spec, gpu=world.device.type == "cuda", starts=True)
    print(f"engine: {name}", flush=True)
    config = config.replace(rollout={"engine": name})
    return start_engine(config, spec, choose_backend(config.model, world.device), world)


def _prefill(engine: Engine, rows: int, prompt_tokens: int, vocab: int) -> list[Key]:
    """Submits `rows` requests, and steps until each has its first token."""
    random = np.random.default_rng(rows)
    sampling = Sampling(RESPONSE_TOKENS, stop_ids=(), temperature=0.6)
    keys = [Key(rows, member) for member in range(rows)]
    for key in keys:
        ids = random.integers(vocab // 2, size=prompt_tokens, dtype=np.int32)  # none is special
        engine.submit(Request(key, ids, sampling, seed=key.member))
    waiting = set(keys)
    while waiting:
        waiting -= {output.key for output in engine.step() + engine.flush() if output.ids}
    return keys


def _burst_step_ms(engine: Engine) -> float:
    """Steps through a burst's worth of tokens, and returns the milliseconds for each."""
    start = time.perf_counter()
    for _ in range(BURST_TOKENS // engine.tokens_per_step):
        engine.step()
    return 1000 * (time.perf_counter() - start) / BURST_TOKENS


def _list_kernels(engine: Engine) -> None:
    """Prints the kernels of one burst by their time. Those that overlap each count in full."""
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
        _burst_step_ms(engine)
        engine.flush()
    microseconds: Counter[str] = Counter()
    launches: Counter[str] = Counter()
    for event in profiler.events():
        if event.device_type == DeviceType.CUDA:
            microseconds[event.name] += event.device_time_total / BURST_TOKENS
            launches[event.name] += 1
    print("  us a step  launches  kernel")
    for name, total in microseconds.most_common(LISTED_KERNELS):
        print(f"{total:11.1f}{launches[name] / BURST_TOKENS:10.1f}  {name[:78]}")
    print(f"{microseconds.total():11.1f}{launches.total() / BURST_TOKENS:10.1f}  all", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", help=f"a folder, or one of {', '.join(tail_workload.SHAPES)}")
    parser.add_argument("--rows", type=int, nargs="+", help=f"{ROWS}, or 8 in a sweep")
    parser.add_argument("--context", type=int, default=CONTEXT, metavar="TOKENS")
    parser.add_argument("--kernels", action="store_true", help="list the GPU's kernels by time")
    parser.add_argument("--sweep", action="store_true", help="time the products alone")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", dest="settings")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(args.model)
        if args.model in tail_workload.SHAPES:
            folder = Path(scratch)
            (folder / "config.json").write_text(json.dumps(tail_workload.model_config(args.model)))
        if args.sweep:
            for rows in args.rows or [8]:
                decode_sweep.sweep(read_spec(folder, 1), rows, torch.device("cuda"))
        else:
            token_step_ms(folder, args.rows or ROWS, args.settings, args.context, args.kernels)


if __name__ == "__main__":
    main()
