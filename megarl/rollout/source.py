"""Where a step's samples come from: the engine and the reward, or a folder to replay."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from megarl.algorithms.shaping import shaped
from megarl.cluster.launch import local_ranks
from megarl.cluster.world import World
from megarl.config.schema import Stage
from megarl.data.sample import Sample, Summary
from megarl.data.sample_files import read_samples
from megarl.data.sampler import Draw, Sampler
from megarl.errors import RunError
from megarl.job import Job
from megarl.monitor.monitor import Monitor
from megarl.monitor.validation import validation_metrics
from megarl.rewards.pool import RewardPool, check_failures
from megarl.rollout.engine import Engine, Sampling
from megarl.rollout.scheduler import Scheduler


def summarise(held: Sequence[Sample], world: World) -> list[Summary]:
    """Every rank's samples without their tokens, in order."""
    gathered = world.gather([Summary.of(sample) for sample in held])
    return sorted((s for part in gathered for s in part), key=lambda s: s.key)


def informative_groups(batch: Sequence[Summary], metric: str) -> list[int]:
    """Those in which `metric` differs, and those of one sample."""
    values = defaultdict(list)
    for s in batch:
        found = {"score": s.reward, **s.extras, "reward": s.reward}
        if metric not in found and not s.failed:
            raise RunError(
                f"algorithm.dynamic_sampling.metric is {metric}, which the reward doesn't return. "
                f"Use one of {', '.join(found)}."
            )
        values[s.key.group].append(found.get(metric, 0.0))
    return [group for group, found in values.items() if len(found) == 1 or len(set(found)) > 1]


class Source:
    def __init__(self, job: Job, engine: Engine | None, world: World, monitor: Monitor) -> None:
        """Only a replay without validation has no engine."""
        self._job, self._world, self._monitor = job, world, monitor
        config, replica = job.config, job.config.rollout.tp
        self._scheduler = Scheduler(engine, world, replica, config.run.seed) if engine else None
        self.sampler = Sampler(
            job.train, config.run.seed, config.data.shuffle, job.total_prompts, job.epoch_prompts
        )
        pools = max(local_ranks() // replica, 1)
        self._pool, self._seen_failures = RewardPool(config.reward, pools), set[str]()

    def close(self) -> None:
        self._pool.close()

    def state(self) -> dict[str, Any]:
        return {"trained": self.sampler.position}

    def restore(self, state: dict[str, Any]) -> None:
        self.sampler.position = state["trained"]

    @property
    def exhausted(self) -> bool:
        """Dynamic sampling can use the prompts up before the planned last step."""
        return not self._job.replay and self.sampler.position >= self._job.total_prompts

    def samples(self, step: int, stage: Stage) -> list[Sample]:
        """This rank's part of the step's scored samples."""
        job, config = self._job, self._job.config
        if job.replay:
            with self._monitor.phase("gen"):
                everything = read_samples(
                    job.replay[step - 1], job.spec.vocab, config.max_sequence_tokens
                )
            return everything[self._world.rank :: self._world.size]
        self._monitor.add({"training/epoch": self.sampler.position // job.epoch_prompts})
        if config.algorithm.dynamic_sampling.metric:
            return self._informative(step, stage)
        return self._round(step, stage, config.rollout.prompts_per_step)

    def validate(self, step: int, stage: Stage) -> None:
        job, settings = self._job, self._job.config.eval
        draws = [Draw(prompt, i, epoch=-1) for i, prompt in enumerate(job.val)]
        limit = settings.max_response_tokens or stage.tokens
        sampling = Sampling(
            limit, job.tokenizer.stop_ids, settings.temperature, settings.top_p, settings.top_k
        )
        held = self._generate("testing", draws, settings.samples_per_prompt, sampling, step)
        batch = summarise(held, self._world)
        scored = [(draws[s.key.group].prompt.row.data_source, s) for s in batch]
        self._monitor.add(validation_metrics(scored, settings.samples_per_prompt))
        self._monitor.show_samples("samples/validation", held)

    def _round(self, step: int, stage: Stage, prompts: int) -> list[Sample]:
        settings, reward = self._job.config.rollout, self._job.config.reward
        stops, size = self._job.tokenizer.stop_ids, stage.samples_per_prompt or 1
        sampling = Sampling(
            stage.tokens, stops, settings.temperature, settings.top_p, settings.top_k
        )
        held = self._generate("gen", self.sampler.take(prompts), size, sampling, step - 1)
        for s in held if reward.shapes else ():
            s.extras["score"] = s.reward
            s.reward = shaped(s.reward, len(s.response_ids), stage.tokens, reward)
        return held

    def _informative(self, step: int, stage: Stage) -> list[Sample]:
        """DAPO's dynamic sampling: new prompts, until enough groups can teach something."""
        settings = self._job.config.algorithm.dynamic_sampling
        wanted, rounds = self._job.config.rollout.prompts_per_step, 0
        held, seen, groups = list[Sample](), list[Summary](), list[int]()
        while len(groups) < wanted and not self.exhausted:
            if rounds == settings.max_rounds:
                raise RunError(
                    f"After {rounds} rounds only {len(groups)} of {wanted} groups differ in "
                    f"{settings.metric}: the prompts are too easy or too hard (mean reward "
                    f"{np.mean([s.reward for s in seen]):.3g}). Change them, or raise "
                    "algorithm.dynamic_sampling.max_rounds."
                )
            new = self._round(step, stage, settings.prompts_per_round or wanted)
            batch = summarise(new, self._world)
            groups += (found := informative_groups(batch, str(settings.metric)))
            # If the prompts end with nothing found, the last step trains on what it has.
            kept = set(found) if groups or not self.exhausted else {s.key.group for s in batch}
            held += [s for s in new if s.key.group in kept]
            seen, rounds = seen + batch, rounds + 1
        self._monitor.add(
            {
                "train/num_gen_batches": rounds,
                "train/informative_ratio": len(groups) / len({s.key.group for s in seen}),
                "train/unfiltered_clip_ratio": np.mean([s.finish == "length" for s in seen]).item(),
                "train/unfiltered_score": np.mean([s.reward for s in seen]).item(),
            }
        )
        surplus = set(groups[wanted:])
        return [s for s in held if s.key.group not in surplus]

    def _generate(
        self, phase: str, draws: Sequence[Draw], count: int, sampling: Sampling, version: int
    ) -> list[Sample]:
        """The samples that finished on this rank, scored."""

        def submit(sample: Sample) -> None:
            row = draws[sample.key.group - draws[0].group].prompt.row
            self._pool.submit(sample.key, row, self._job.tokenizer.decode(sample.response_ids))

        assert self._scheduler is not None
        with self._monitor.phase(phase, len(draws) * count) as advance:
            self._scheduler.admit(draws, count, sampling)
            self._scheduler.run(version, advance, score=submit)
        held = self._scheduler.collect()
        with self._monitor.phase("reward") if phase == "gen" else nullcontext():
            scores = self._pool.collect(self._world.pulse.tick)
            own = [scores[s.key] for s in held if scores[s.key].status != "ok"]
            failed = [score for part in self._world.gather(own) for score in part]
        for s in held:
            score = scores[s.key]
            s.reward, s.extras, s.failed = score.value, dict(score.extras), score.status != "ok"

        prefix = "reward" if phase == "gen" else "val-aux"
        for status in ("error", "timeout", "nan"):
            self._monitor.count(
                f"{prefix}/failed/{status}", sum(s.status == status for s in failed)
            )
        if self._world.rank == 0:
            check_failures(failed, len(draws) * count, self._job.config.reward)
        for score in failed:
            if score.status not in self._seen_failures:
                self._seen_failures.add(score.status)
                self._monitor.warn(
                    f"{score.detail}\nIt scored {score.value:g}; {prefix}/failed/* counts such."
                )
        return held
