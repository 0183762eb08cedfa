"""Where a step's samples come from: the engine and the reward, given chats, or a replay."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from megarl.algorithms.shaping import shaped
from megarl.cluster.world import World
from megarl.config.schema import Stage
from megarl.data.sample import Sample, Summary
from megarl.data.sample_files import read_samples
from megarl.data.sampler import Draw, Sampler
from megarl.engines.engine import Sampling
from megarl.job import Job
from megarl.monitor.metrics import Metrics
from megarl.monitor.monitor import Monitor
from megarl.monitor.progress import Advance
from megarl.monitor.validation import validation_metrics
from megarl.rewards.pool import check_failures
from megarl.rollout.admission import Admission
from megarl.rollout.backlog import Backlog
from megarl.rollout.dynamic import Filter
from megarl.rollout.fleet import Fleet
from megarl.rollout.scheduler import Order, Scheduler
from megarl.rollout.start import start_rewards
from megarl.supervised import demonstrator_of


def summarise(held: Sequence[Sample], world: World) -> list[Summary]:
    """Every rank's samples without their tokens, in order."""
    gathered = world.gather([Summary.of(sample) for sample in held])
    return sorted((s for part in gathered for s in part), key=lambda s: s.key)


class Validation(NamedTuple):
    """What one pass over `data.val` gave."""

    held: list[Sample]  # on this rank
    metrics: Metrics


class RolloutManager:
    def __init__(
        self,
        job: Job,
        fleet: Fleet | None,
        world: World,
        monitor: Monitor,
        sync: Callable[[], None] = lambda: None,
    ) -> None:
        """`fleet` is None if the job needs no engine. `sync` is as for `Scheduler`."""
        self._job, self._fleet, self._world, self._monitor = job, fleet, world, monitor
        config, settings = job.config, job.config.rollout
        self._sampler = Sampler(
            job.train, config.run.seed, config.data.shuffle, job.total_prompts, job.epoch_prompts
        )
        self.trained = 0  # prompts that steps have used up
        self._backlog = Backlog(
            self._sampler, settings.prompts_per_step, settings.max_staleness, job.steps
        )
        self._filter = Filter(config.algorithm.dynamic_sampling, settings.prompts_per_step)
        self._admission = Admission(config, self._backlog, self._filter, self._orders)
        self._seen_failures = set[str]()
        self._invalid_extras = set[str]()
        if fleet:
            self._pool = start_rewards(config, world)
            self.scheduler = Scheduler(
                job, fleet, self._pool, world, monitor, self._admission, sync
            )

    def close(self) -> None:
        if self._fleet:
            self.scheduler.close()
            self._pool.close()

    def state(self) -> dict[str, Any]:
        """Groups in flight are saved as their prompts, and start again."""
        with self.scheduler.lock if self._fleet else nullcontext():
            position = self._sampler.position
            pending = self._backlog.pending + self._sampler.again
        trained = position - len(pending)
        return {"prompts": {"trained": trained, "position": position, "pending": pending}}

    def restore(self, state: dict[str, Any]) -> None:
        prompts = state["prompts"]
        self._sampler.position = prompts["position"]
        self._sampler.again = sorted(prompts["pending"])
        self.trained = prompts["trained"]

    def pause(self) -> None:
        if self._fleet:
            self._fleet.pause()

    def load_weights(self, buckets: Iterable[dict[str, Tensor]], version: int) -> None:
        assert self._fleet is not None
        self._fleet.load_weights(buckets, version)
        with self.scheduler.lock:
            self._backlog.set_version(version)

    def samples(self, step: int, stage: Stage) -> list[Sample]:
        """This rank's part of the step's scored samples."""
        job, config = self._job, self._job.config
        if job.replay:
            with self._monitor.phase("gen"):
                everything = read_samples(
                    job.replay[step - 1], job.spec.vocab, config.max_sequence_tokens
                )
            return everything[self._world.rank :: self._world.size]
        self._monitor.add({"training/epoch": self.trained // job.epoch_prompts})
        if config.algorithm.supervised:
            with self._monitor.phase("gen"):
                draws = self._sampler.take(config.rollout.prompts_per_step)
                self.trained += len(draws)
                return self._demonstrations(draws, version=step - 1)
        if config.rollout.max_staleness:
            orders = self._next_ready(stage)
        elif config.algorithm.dynamic_sampling.metric:
            orders = self._informative(stage)
        else:
            orders = self._round(stage, config.rollout.prompts_per_step)
        with self.scheduler.lock:
            own = self.state()["prompts"]["trained"], self._filter.end_step()
        self.trained, metrics = self._world.gather(own)[0]  # with remote engines, rank 0 knows
        self._monitor.add(metrics)
        if self._fleet and self._fleet.remote:
            self._monitor.add({"rollout/replica_restarts": self._fleet.restarts})
        return _held(orders)

    def validate(self, stage: Stage) -> Validation:
        """No weights arrive meanwhile, so every token has one version."""
        job, settings = self._job, self._job.config.eval
        limit, size = settings.max_response_tokens or stage.tokens, settings.samples_per_prompt
        sampling = Sampling(
            limit, job.tokenizer.stop_ids, settings.temperature, settings.top_p, settings.top_k
        )
        orders = [Order(Draw(prompt, i, -1), size, sampling) for i, prompt in enumerate(job.val)]
        self._complete(orders, "testing", "testing")
        held = _held(orders)
        batch = summarise(held, self._world)
        scored = [(orders[s.key.group].draw.prompt.row.data_source, s) for s in batch]
        return Validation(held, validation_metrics(scored, size))

    def held_out(self, advance: Advance) -> Iterator[list[Sample]]:
        """This rank's part of the held-out chats, as many at a time as a step takes."""
        rows = self._job.held_out
        sampler = Sampler(rows, seed=0, shuffle=False, total=len(rows))
        while sampler.left:
            draws = sampler.take(self._job.config.rollout.prompts_per_step)
            yield self._demonstrations(draws, version=0)
            advance(len(draws))

    def _demonstrations(self, draws: Sequence[Draw], version: int) -> list[Sample]:
        """The samples of this rank's share of the rows."""
        demonstrator = demonstrator_of(self._job.config, self._job.tokenizer)
        return [
            sample
            for draw in draws[self._world.rank :: self._world.size]
            for sample in demonstrator.samples(draw.prompt.row, draw.group, version)
        ]

    def _orders(self, draws: Sequence[Draw], stage: Stage) -> list[Order]:
        settings, stops = self._job.config.rollout, self._job.tokenizer.stop_ids
        sampling = Sampling(
            stage.tokens, stops, settings.temperature, settings.top_p, settings.top_k
        )
        shape = partial(self._shape, stage.tokens)
        return [Order(draw, stage.samples_per_prompt or 1, sampling, shape) for draw in draws]

    def _shape(self, limit: int, s: Sample) -> None:
        if (settings := self._job.config.reward).shapes:
            s.extras["score"] = s.reward
            s.reward = shaped(s.reward, len(s.response_ids), limit, settings)

    def _round(self, stage: Stage, prompts: int) -> list[Order]:
        self._complete(orders := self._orders(self._sampler.take(prompts), stage), "gen", "reward")
        return orders

    def _informative(self, stage: Stage) -> list[Order]:
        """Rounds of new prompts, until enough groups can teach something."""
        wanted, kept, new = self._job.config.rollout.prompts_per_step, list[Order](), list[Order]()
        while len(kept) < wanted and self._sampler.left:
            self._filter.check()
            new = self._round(stage, self._filter.round)
            found = set(self._filter(summarise(_held(new), self._world)))
            kept += [order for order in new if order.draw.group in found]
        return kept[:wanted] or new  # if the prompts end, the last step trains on what it has

    def _complete(self, orders: list[Order], generating: str, scoring: str) -> None:
        total = sum(order.size for order in orders)

        def done() -> bool:
            self._check_failures(orders, total)  # a judge that hangs needn't time out for all
            return all(order.done for order in orders)

        self.scheduler.add(orders)
        self._wait(done, lambda: sum(o.finished for o in orders), total, (generating, scoring))
        self._count_failures(orders, "reward" if generating == "gen" else "val-aux")

    def _next_ready(self, stage: Stage) -> list[Order]:
        """The first groups to be ready, unless an older one would expire."""
        wanted = self._job.config.rollout.prompts_per_step
        taken, dropped = list[Order](), list[Order]()

        def done() -> bool:
            nonlocal taken, dropped
            self._admission.stage = stage
            under_way = self._admission.under_way
            step_size = wanted * (stage.samples_per_prompt or 1)
            self._check_failures(under_way, max(sum(o.size for o in under_way), step_size))
            taken, dropped = self._admission.take() or ([], [])
            return bool(taken)

        self._wait(done, lambda: min(self._admission.ready, wanted), wanted, ("gen", "reward"))
        self._count_failures(taken + dropped, "reward")
        return taken

    def _wait(
        self, done: Callable[[], bool], count: Callable[[], int], total: int, phases: Sequence[str]
    ) -> None:
        """The time goes to the second phase while only rewards are outstanding."""
        shown, now = 0, 0

        def look(advance: Advance) -> int | None:
            nonlocal shown
            if (found := count()) > shown:
                advance(found - shown)
                shown = found
            if done():
                return -1
            return int(scoring) if (scoring := self.scheduler.only_scoring()) != now else None

        while now >= 0:
            with self._monitor.phase(phases[now], (total - shown) * (now == 0)) as advance:
                now = self.scheduler.wait(partial(look, advance))
        with self._monitor.timed(phases[1]):  # so that the tag is there at every step
            pass

    def _check_failures(self, orders: Sequence[Order], total: int) -> None:
        """Stops the run once the failures so far are too many of `total`. Rank 0 says so."""
        if self._world.rank == 0:
            failed = [score for order in orders for score in order.failures]
            check_failures(failed, total, self._job.config.reward)

    def _count_failures(self, orders: Sequence[Order], prefix: str) -> None:
        failed = [score for order in orders for score in order.failures]
        for status in ("error", "timeout", "nan"):
            self._monitor.count(
                f"{prefix}/failed/{status}", sum(s.status == status for s in failed)
            )
        self._check_failures(orders, sum(order.size for order in orders))
        for score in failed:
            if score.status not in self._seen_failures:
                self._seen_failures.add(score.status)
                self._monitor.warn(
                    f"{score.detail}\nIt scored {score.value:g}; {prefix}/failed/* counts such."
                )
        self._warn_of_invalid_extras(orders)

    def _warn_of_invalid_extras(self, orders: Sequence[Order]) -> None:
        for order in orders:
            extras = (pair for summary in order.scored for pair in summary.extras.items())
            for name, value in extras:
                if not math.isfinite(value) and name not in self._invalid_extras:
                    self._invalid_extras.add(name)
                    self._monitor.warn(
                        f"the reward returned {value} for {name} on {order.draw.prompt.row.where}. "
                        "Such values are no scores, and are left out of the means."
                    )


def _held(orders: Sequence[Order]) -> list[Sample]:
    """By position, and not by finishing time."""
    return sorted((s for order in orders for s in order.held), key=lambda s: s.key)
