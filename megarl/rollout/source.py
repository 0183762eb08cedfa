"""Where a step's samples come from: the engine and the reward, or a folder to replay."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace

from megarl.cluster.world import World
from megarl.data.sample import Sample, Summary
from megarl.data.sample_files import read_samples
from megarl.data.sampler import Draw, Sampler
from megarl.job import Job
from megarl.monitor.metrics import validation_metrics
from megarl.monitor.monitor import Monitor
from megarl.rollout.engine import Engine, Sampling
from megarl.rollout.scheduler import Scheduler


def summarise(held: Sequence[Sample], world: World) -> list[Summary]:
    """Every rank's samples without their tokens, in order."""
    gathered = world.gather([Summary.of(sample) for sample in held])
    return sorted((s for part in gathered for s in part), key=lambda s: s.key)


class Source:
    def __init__(self, job: Job, engine: Engine | None, world: World, monitor: Monitor) -> None:
        """Only a replay without validation has no engine."""
        self._job, self._world, self._monitor = job, world, monitor
        config, settings = job.config, job.config.rollout
        self._scheduler = None
        if engine:
            self._scheduler = Scheduler(engine, world, settings.tp, config.run.seed)
        self._sampler = Sampler(job.train, config.run.seed, config.data.shuffle, job.total_prompts)
        self._plain = Sampling(settings.stages[0].tokens, job.tokenizer.stop_ids)

    def samples(self, step: int) -> list[Sample]:
        """This rank's part of the step's scored samples."""
        job, settings, monitor = self._job, self._job.config.rollout, self._monitor
        if job.replay:
            with monitor.phase("gen"):
                everything = read_samples(
                    job.replay[step - 1], job.spec.vocab, job.config.max_sequence_tokens
                )
            return everything[self._world.rank :: self._world.size]
        draws = self._sampler.take(settings.prompts_per_step)
        monitor.add({"training/epoch": draws[0].epoch})
        sampling = replace(
            self._plain,
            temperature=settings.temperature,
            top_p=settings.top_p,
            top_k=settings.top_k,
        )
        return self._generate("gen", draws, settings.samples_per_prompt, sampling, step - 1)

    def validate(self, step: int) -> None:
        settings, monitor = self._job.config.eval, self._monitor
        draws = [Draw(prompt, i, epoch=-1) for i, prompt in enumerate(self._job.val)]
        sampling = replace(self._plain, temperature=settings.temperature)
        held = self._generate("testing", draws, settings.samples_per_prompt, sampling, step)
        batch = summarise(held, self._world)
        scored = [(draws[s.key.group].prompt.row.data_source, s) for s in batch]
        monitor.add(validation_metrics(scored, settings.samples_per_prompt))
        monitor.show_samples("samples/validation", held)

    def _generate(
        self, phase: str, draws: Sequence[Draw], count: int, sampling: Sampling, version: int
    ) -> list[Sample]:
        """The samples that finished on this rank, scored."""

        def score(sample: Sample) -> None:
            with self._monitor.timed("reward") if phase == "gen" else nullcontext():
                row = draws[sample.key.group - draws[0].group].prompt.row
                text = self._job.tokenizer.decode(sample.response_ids)
                sample.reward, sample.extras = self._job.scorer(row, text)

        assert self._scheduler is not None
        with self._monitor.phase(phase, len(draws) * count) as advance:
            self._scheduler.admit(draws, count, sampling)
            self._scheduler.run(version, advance, score=score)
        return self._scheduler.collect()
