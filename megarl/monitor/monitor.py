"""Times a step's phases, and sends its figures to the console and the run directory."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import chain
from operator import itemgetter
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike

from megarl.cluster.world import World
from megarl.config.schema import Config
from megarl.data.sample import Sample
from megarl.data.sample_files import as_lines, validation_record, write_lines
from megarl.data.summaries import Summaries
from megarl.errors import RunError
from megarl.job import Job
from megarl.monitor import console
from megarl.monitor.alarm import GapAlarm
from megarl.monitor.flow import Flow
from megarl.monitor.guard import LogGuard
from megarl.monitor.journal import Journal
from megarl.monitor.kept_samples import SampleWriter, in_order
from megarl.monitor.metrics import (
    Metrics,
    batch_metrics,
    length_metrics,
    source_metrics,
    speed_metrics,
)
from megarl.monitor.pace import Pace, PaceLines
from megarl.monitor.peaks import Peaks, is_out_of_memory
from megarl.monitor.progress import Advance, silent
from megarl.monitor.run_dir import RunDirectory
from megarl.monitor.timeline import Timeline

SHOWN_SAMPLES = 4


class Monitor:
    """A step's timings, metrics and samples. Every rank makes the same calls; rank 0 writes."""

    def __init__(self, job: Job, config: Config, world: World, logged: int | None = None) -> None:
        """The run directory holds the steps up to `logged`. With None, nothing is written."""
        self._job = job
        self._world = world
        self.peaks = Peaks(world)
        self.guard = LogGuard()
        self._pace_lines = PaceLines(world)
        self.kept_samples = SampleWriter(world, job.tokenizer, self.guard)
        self._files = None
        if logged is not None and world.rank == 0:
            self._files = RunDirectory(job.run_dir, config, logged, self.guard)
            revision = f" at {config.model.revision}" if config.model.revision else ""
            console.say(f"{config.model.path}{revision}: {job.steps} step(s), into {job.run_dir}")
            for note in job.notes:
                console.warn(note)
        self.alarm = GapAlarm(config.rollout.truncated, config.has_fp8)
        self._timeline = Timeline(colocated=not config.rollout.gpus)
        self._journal = Journal(config, world.size, job.steps)
        self.begin(0)

    def say(self, text: str) -> None:
        if self._world.rank == 0:
            console.say(text)

    def warn(self, text: str) -> None:
        if self._world.rank == 0:
            console.warn(text)

    def begin(self, step: int) -> None:
        """Starts a step's clock, with no metrics yet."""
        self._profile = None
        if step in self._job.config.run.profile:
            self._profile = torch.profiler.profile()
            self._profile.start()
        self._step = step
        self._began = time.perf_counter()
        self.metrics: Metrics = {}
        self._seconds: Metrics = {}
        self._batch = Summaries.of([])
        self._staleness: ArrayLike = []
        self._paces: dict[str, object] = {}
        self._timeline.begin()

    @contextmanager
    def phase(self, name: str, total: int = 0) -> Iterator[Advance]:
        """Timed until the GPU is done. With a `total`, it shows its progress."""
        label = f"step {self._step} {name}"
        is_shown = total and self._world.rank == 0
        progress = console.progress(label, total) if is_shown else nullcontext(silent)
        pulse = self._world.pulse
        pulse.enter(label)
        with self.timed(name), progress as show:

            def advance(done: int) -> None:
                pulse.tick()
                show(done)

            try:
                yield advance
                if self._world.device.type == "cuda":  # not for weights that are being prefetched
                    torch.cuda.current_stream().synchronize()
            except RuntimeError as error:
                if is_out_of_memory(error):
                    raise RunError(self.peaks.explain(name, error)) from None
                raise
            self.peaks.note(name)
        pulse.enter(f"step {self._step}, after {name}")

    @contextmanager
    def timed(self, name: str) -> Iterator[None]:
        """Adds to `timing_s/NAME`, and is named in a profile."""
        began = time.perf_counter()
        with torch.profiler.record_function(name), self._timeline.phase(name):
            yield
        self._seconds[name] = self._seconds.get(name, 0) + time.perf_counter() - began

    def add(self, metrics: Metrics) -> None:
        self.metrics |= metrics

    def count(self, tag: str, number: int) -> None:
        self.metrics[tag] = self.metrics.get(tag, 0) + number

    def flow(self, flow: Flow) -> None:
        """Rank 0's counts. In a split run it is called from the scheduler's thread."""
        if self._files:
            self._timeline.flow(flow)

    def add_paces(self, own: Sequence[Pace]) -> None:
        """Records how fast the replicas worked, from what each rank knows."""
        lines = self._pace_lines.gather(own)
        self._paces = {"paces": lines} if lines else {}
        config = self._job.config
        if config.rollout.has_episodes and config.generates_samples and not config.rollout.gpus:
            idle = self._world.stack(np.array(sum(pace.idle_seconds for pace in own)))
            of_replicas = idle[:: config.rollout.tp]  # a replica's first rank has its episodes
            self.add({"episodes/engine_idle_s": float(of_replicas.mean())})

    def histogram(self, name: str, values: ArrayLike) -> None:
        if self._files:
            self._files.histogram(self._step, f"histogram/{name}", values)

    def add_batch(self, held: Sequence[Sample], batch: Summaries) -> None:
        """Records a step's samples: those that this rank holds, and the summaries of all."""
        self._batch = batch
        if self._job.config.algorithm.supervised:
            self.add(length_metrics(batch))
        else:
            self.add(batch_metrics(batch))
            self.histogram("reward", batch.column("reward")[~batch.column("left_out")])
            if self._files:
                self._journal.choose_texts(self._step, held, self._job.tokenizer)
        if self._job.mixes_sources and not self._job.config.algorithm.supervised:
            self.add(source_metrics(batch))
        self.add({"training/global_step": self._step})
        lengths = batch.column("response_tokens")
        ages = self._step - 1 - batch.column("oldest")[lengths > 0]
        if len(ages) and self._job.config.generates_samples:  # a replay's are another run's
            self._staleness = ages
            self.add({"staleness/mean": float(ages.mean()), "staleness/max": int(ages.max())})
        self.show_samples("samples/train", held)
        self.histogram("response_length", lengths)
        if self._job.config.run.keep_samples:
            path = self._job.run_dir / "samples" / f"step_{self._step}.jsonl"
            with_routes = bool(self._job.spec.router) and self._job.config.run.keep_routes
            self.kept_samples.start(path, self._step, held, batch, with_routes)

    def add_validation(self, held: Sequence[Sample], metrics: Metrics) -> None:
        self.add(metrics)
        self.show_samples("samples/validation", held)
        if self._job.config.eval.keep_samples:
            path = self._job.run_dir / "validation" / f"step_{self._step}.jsonl"
            self.keep_validation(held, path)

    def keep_validation(self, held: Sequence[Sample], path: Path) -> None:
        """Writes all ranks' validation samples, with their rows' answers. Each encodes its own."""
        job = self._job
        what = "the validation samples"
        lines = [(sample.key, line) for sample in in_order(held) for line in sample.lines]
        records = (
            validation_record(line, job.val[key.group].row, job.tokenizer) for key, line in lines
        )
        own = None
        with self.guard.writing(what, self._step):
            own = [(key, text) for (key, _), text in zip(lines, as_lines(records), strict=True)]
        parcels = self._world.gather_to_first(own)
        if self._world.rank == 0 and None not in parcels:
            texts = sorted(chain.from_iterable(filter(None, parcels)), key=itemgetter(0))
            with self.guard.writing(what, self._step):
                write_lines(path, (text for _, text in texts))

    def show_samples(self, tag: str, held: Sequence[Sample]) -> None:
        if self._files and held:
            tokenizer = self._job.tokenizer
            stride = math.ceil(len(held) / SHOWN_SAMPLES)
            texts = [
                f"[prompt]\n{tokenizer.decode_prompt(sample.prompt_ids)}\n"
                f"[response: reward {sample.reward:g}, finish {sample.finish}]\n"
                + tokenizer.decode_response(sample.response_ids)
                for sample in held[::stride]
            ]
            self._files.texts(self._step, tag, texts)

    def end(self) -> Metrics:
        """Logs the step, and returns its metrics."""
        flow_metrics, picture = self._timeline.end(len(self._batch))
        self._seconds["step"] = time.perf_counter() - self._began
        if self._profile:
            self._write_profile(self._profile)
            self._profile = None
        if self._batch:
            self._add_speed_and_memory()
            if self._job.config.generates_samples:
                self.add(flow_metrics)
        if self._files and self.metrics:
            if self._batch:
                record = self._journal.line(self._batch, self._staleness, picture | self._paces)
                self._files.line("timeline.jsonl", self._step, record)
            self._files.scalars(self._step, self.metrics)
            for line in console.step_lines(self._step, self._job.steps, self.metrics):
                console.say(line)
            self._check_gap()
        return self.metrics

    def close(self) -> None:
        if self._profile:  # of a step that never ended
            self._profile.stop()
        self.kept_samples.wait()
        if self._files:
            self._files.close()
        losses = self.guard.losses()
        if losses:
            console.warn(losses)

    def _add_speed_and_memory(self) -> None:
        work = self.metrics.get("perf/update_tflop")
        engine_gpus = self._job.config.rollout.gpus
        self.add(speed_metrics(self._batch, self._seconds, work, self._world, engine_gpus))
        self.add(self.peaks.take())

    def _check_gap(self) -> None:
        gap = self.metrics.get("training/rollout_logprob_gap")
        if gap is None or self._job.replay:  # whose log-probs come from another run's engine
            return
        warning = self.alarm.check(gap, self.metrics.get("perf/skipped_token_ratio", 0.0))
        if warning:
            console.warn(warning)

    def _write_profile(self, profile: torch.profiler.profile) -> None:
        profile.stop()
        folder = self._job.run_dir / "profile"
        path = folder / f"step_{self._step}_rank_{self._world.rank}.json.gz"
        with self.guard.writing(f"rank {self._world.rank}'s profile", self._step):
            folder.mkdir(parents=True, exist_ok=True)
            try:
                profile.export_chrome_trace(str(path))
            except Exception:
                path.unlink(missing_ok=True)
                raise
            self.say(f"step {self._step} is traced in {folder}")
