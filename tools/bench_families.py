"""Each family's log-prob gap, update MFU and token step, as the table of docs/models.md.

    python tools/bench_families.py DIR                      # on one GPU of 80 GB
    python tools/bench_families.py DIR --models Moonlight   # the table keeps the earlier rows
    python tools/bench_families.py DIR --tiny               # a dry run, also on a CPU

A model of family_workload.py takes a step, has every tensor perturbed and synced, and takes
another. The table has the gap of each step. Then the second update runs again, to be timed without
any compiler, and the engine decodes as in bench_decode.py.

Starting takes far longer than all that, so each model has a process, and they all start their
engines at once. Trainers start as the GPU's memory allows. While one process is timed, the others
are suspended. Each leaves its log and its figures in DIR.
"""

import argparse
import json
import multiprocessing
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import bench_decode
import family_workload
import psutil
import torch
from family_workload import MODELS

from megarl.cluster.world import join_world
from megarl.config.load import load_config
from megarl.kernels.delta_rule import Bounds, convolve, delta_rule, gated_norm
from megarl.memory.hardware import GIB
from megarl.memory.parameters import parameters
from megarl.monitor.metrics import peak_tflops
from megarl.preparation import prepare
from megarl.rollout.start import start_reward_model
from megarl.runtime import running

if TYPE_CHECKING:
    from megarl.trainer import Trainer
    from megarl.training.batch import Batch

Figures = dict[str, Any]
ROWS = 64  # of a token step
PERTURBATION = 0.2  # of a tensor's own spread
GPU_GIB = 76
ENGINE_GIB = 3.5  # on average, with its KV cache and its process's CUDA context
BYTES_PER_PARAMETER = 18  # its value, gradient, master and moments
ACTIVATIONS_GIB = 8
COLUMNS = {
    "layers": "{}",
    "experts": "{}",
    "gap": "{:.3f}",
    "gap, perturbed": "{:.3f}",
    "update MFU": "{:.0%}",
    "token step": "{:.2f} ms",
    "bursts": "{}",
}


def measure(parent: Connection, folder: Path, tiny: bool) -> None:
    """One model's process. It waits for the parent's answer to each message."""

    def tell(kind: str, value: object = None) -> None:
        print(time.strftime("%X"), kind, value, flush=True)
        parent.send((kind, value))
        parent.recv()

    spec = family_workload.write(folder, folder.name, tiny)
    experts = spec.router.experts if spec.router else ""
    tell("figures", {"layers": spec.layers, "experts": experts})
    job = prepare(load_config(str(folder / "recipe.yaml"), []), ranks=1)
    gib = parameters(spec) * BYTES_PER_PARAMETER / GIB + ACTIVATIONS_GIB
    with (
        join_world() as world,
        _before_the_models(lambda: tell("room", gib)),
        running(job, world) as trainer,
    ):
        assert trainer.engine
        tell("figures", {"bursts": "yes" if trainer.engine.tokens_per_step > 1 else "no"})
        trainer.start(0)
        gap, _ = _step(trainer, 1)
        tell("figures", {"gap": gap})
        _perturb(trainer)
        trainer.sync_engine(1)
        gap, batch = _step(trainer, 2)
        tell("figures", {"gap, perturbed": gap})

        def token_step(rows: int, context: int) -> float:
            assert trainer.engine
            return bench_decode.engine_step_ms(trainer.engine, rows, spec.vocab, context)

        tell("quiet")
        tell("figures", _update_speed(trainer, batch))
        step_ms = token_step(2, 1) if tiny else token_step(ROWS, bench_decode.CONTEXT)
        tell("figures", {"token step": step_ms})
        tell("done")


@contextmanager
def _before_the_models(wait: Callable[[], None]) -> Iterator[None]:
    """Has a trainer call `wait` between its engine's start and the loading of its models."""
    triton_cache = os.environ["TRITON_CACHE_DIR"]

    def wait_and_start(*arguments: Any) -> Any:
        os.environ["TRITON_CACHE_DIR"] = triton_cache  # vLLM may have set one of its own
        torch.cuda.empty_cache()
        wait()
        return start_reward_model(*arguments)

    # megarl.trainer imports this name later, once Megatron is patched.
    with patch("megarl.rollout.start.start_reward_model", wait_and_start):
        yield


def _step(trainer: "Trainer", step: int) -> tuple[float, "Batch"]:
    """A step of the loop, but for its weight sync. Returns its log-prob gap and its batch."""
    trainer.monitor.begin(step)
    rollouts = trainer.rollouts.samples(step, trainer.begin_stage(step))
    trainer.rest_engine()
    batch = trainer.pack(rollouts)
    trainer.roles.score(batch)
    trainer.roles.update(batch, trainer.roles.estimate(batch), step)
    metrics = trainer.monitor.end()
    print(metrics, flush=True)
    assert metrics["actor/grad_norm"] > 0
    return metrics["training/rollout_logprob_gap"], batch


@torch.no_grad()
def _perturb(trainer: "Trainer") -> None:
    for _, parameter in trainer.roles.actor.network.parameters:
        parameter.add_(torch.randn_like(parameter) * (PERTURBATION * parameter.std()))


def _update_speed(trainer: "Trainer", batch: "Batch") -> Figures:
    """The head's time counts, and its FLOPs don't."""
    actor = trainer.roles.actor
    (update,) = batch.updates
    head_flops = 2 * actor.network.spec.hidden * actor.network.spec.vocab * update.computed_tokens
    seconds = []
    for _ in range(4):  # the other processes' kernels may run on into the first
        start = time.perf_counter()
        actor.update(update, lr=0.0)  # which waits for the GPU
        seconds.append(time.perf_counter() - start)
    tflops = 3 * (update.flops - head_flops) / min(seconds) / 1e12
    peak = peak_tflops(trainer.world.device)
    return {"TFLOP/s": tflops} | ({"update MFU": tflops / peak} if peak else {})


def compile_delta_net() -> None:
    """Fills the compilers' caches with fla-core's kernels, while the engines start."""
    tokens, key_heads, heads, size, taps = 8000, 16, 32, 128, 4
    channels = (2 * key_heads + heads) * size
    bounds = Bounds(torch.tensor([0, 300, tokens]).cuda(), torch.tensor([0, 300, tokens]))

    def draw(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        return torch.rand(shape, dtype=dtype, device="cuda", requires_grad=True)

    handed_on = (draw(2, channels, taps), draw(2, heads, size, size, dtype=torch.float32))
    for tails, states in ((None, None), handed_on):
        convolve(draw(tokens, channels), draw(channels, taps), bounds, tails).sum().backward()
        q, k, v = (draw(tokens, count, size) for count in (key_heads, key_heads, heads))
        g = -draw(tokens, heads, dtype=torch.float32)
        output, _ = delta_rule(q, k, v, g, draw(tokens, heads), bounds, states)
        gated_norm(output, v, draw(size, dtype=torch.float32), 1e-6).sum().backward()


def _logged(log: Path, function: Callable[..., None], *arguments: Any) -> None:
    with log.open("w") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    function(*arguments)


class Bench:
    """Starts the models' processes, and shares the GPU among them."""

    def __init__(self, folder: Path, tiny: bool, seconds: float) -> None:
        self._folder = folder
        self._tiny = tiny
        self._deadline = time.monotonic() + seconds
        self._context = multiprocessing.get_context("spawn")
        self._timing = threading.Lock()
        self._memory = threading.Condition()
        self._running: set[str] = set()  # the models that have a process
        self._taken_gib: list[float] = []  # by each trainer

    def start(self, name: str, function: Callable[..., None], *arguments: Any) -> psutil.Process:
        log = self._folder / f"{name}.log"
        process = self._context.Process(target=_logged, args=(log, function, *arguments))
        with self._timing:
            process.start()
        return psutil.Process(process.pid)

    def run(self, name: str) -> None:
        """Serves one model's process until it is done, has failed, or is out of time."""
        figures: Figures = {}
        result = self._folder / f"{name}.json"
        result.write_text("{}")
        own_end, far_end = self._context.Pipe()
        process = self.start(name, measure, far_end, self._folder / name, self._tiny)
        far_end.close()
        self._running.add(name)
        outcome = "ran out of time"
        with ExitStack() as held:
            try:
                while own_end.poll(max(self._deadline - time.monotonic(), 0)):
                    kind, value = own_end.recv()
                    if kind == "done":
                        outcome = "is done"
                        break
                    if kind == "room":
                        held.enter_context(self._room(value))
                    elif kind == "quiet":
                        held.enter_context(self._others_suspended(process))
                    else:
                        figures |= value
                        result.write_text(json.dumps(figures))
                    own_end.send(None)
            except (EOFError, ConnectionError):
                outcome = "failed"
            finally:
                kill(process)
                self._running.remove(name)
        print(f"{time.strftime('%X')} {name} {outcome}: {result.with_name(name)}.log", flush=True)

    def _free_gib(self) -> float:
        return GPU_GIB - ENGINE_GIB * len(self._running) - sum(self._taken_gib)

    @contextmanager
    def _room(self, gib: float) -> Iterator[None]:
        with self._memory:
            self._memory.wait_for(lambda: not self._taken_gib or gib <= self._free_gib())
            self._taken_gib.append(gib)
        try:
            yield
        finally:
            with self._memory:
                self._taken_gib.remove(gib)
                self._memory.notify_all()

    @contextmanager
    def _others_suspended(self, timed: psutil.Process) -> Iterator[None]:
        with self._timing, ExitStack() as resuming:
            for other in set(_tree(psutil.Process())) - {psutil.Process(), *_tree(timed)}:
                _signal(other.suspend)
                resuming.callback(_signal, other.resume)
            yield


def _tree(process: psutil.Process) -> list[psutil.Process]:
    with suppress(psutil.NoSuchProcess):
        return [process, *process.children(recursive=True)]
    return []


def _signal(send: Callable[[], None]) -> None:
    with suppress(psutil.NoSuchProcess):
        send()


def kill(process: psutil.Process) -> None:
    for each in _tree(process):
        _signal(each.kill)


def print_table(folder: Path) -> bool:
    """Prints whatever figures the folder has. Returns whether every row is complete."""
    print("| widths of |", " | ".join(COLUMNS), "|")
    print("|---" * (1 + len(COLUMNS)) + "|")
    is_complete = True
    for name in MODELS:
        path = folder / f"{name}.json"
        if path.exists():
            figures = json.loads(path.read_text())
            is_complete &= "token step" in figures
            cells = [
                form.format(figures[column]) if column in figures else "?"
                for column, form in COLUMNS.items()
            ]
            print(f"| {name} |", " | ".join(cells), "|")
    return is_complete


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", nargs="*", choices=MODELS, default=list(MODELS))
    parser.add_argument("--seconds", type=float, default=460, help="after which all are ended")
    parser.add_argument("--jobs", type=int, default=len(MODELS), help="processes at a time")
    parser.add_argument("--tiny", action="store_true", help="narrow layers and few tokens")
    args = parser.parse_args()
    folder = args.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    os.environ["OMP_NUM_THREADS"] = "1"
    os.environ.setdefault("TRITON_CACHE_DIR", str(folder / "triton"))

    bench = Bench(folder, args.tiny, args.seconds)
    with ThreadPoolExecutor(args.jobs) as pool, ExitStack() as cleanup:
        has_delta_nets = any(name.startswith(("Qwen3.5", "Qwen3-Next")) for name in args.models)
        if has_delta_nets and torch.cuda.is_available():
            cleanup.callback(kill, bench.start("fla", compile_delta_net))
        list(pool.map(bench.run, args.models))
    sys.exit(0 if print_table(folder) else 1)


if __name__ == "__main__":
    main()
