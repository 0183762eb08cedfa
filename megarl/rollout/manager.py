"""Where a step's samples come from: the engine and the reward, given chats, or a replay."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
from torch import Tensor

from megarl.algorithms.shaping import shaped
from megarl.cluster.world import World
from megarl.config.schema import Stage
from megarl.data.episode import Course
from megarl.data.sample import Sample
from megarl.data.sampler import Draw, Sampler
from megarl.data.summaries import Rows, Summaries, summarise
from megarl.engines.engine import Sampling
from megarl.job import Job
from megarl.monitor.metrics import Metrics
from megarl.monitor.monitor import Monitor
from megarl.monitor.progress import Advance
from megarl.monitor.validation import validation_metrics
from megarl.reshard.expert_source import ExpertSource
from megarl.rewards.grader import Grader, Model
from megarl.rewards.scorer import Scorer
from megarl.rollout.admission import Admission, StepGroups, training_groups
from megarl.rollout.backlog import Backlog
from megarl.rollout.baselines import with_baselines
from megarl.rollout.dynamic import GroupFilter, Unfiltered
from megarl.rollout.episodes.failures import EpisodeFailures
from megarl.rollout.episodes.metrics import episode_metrics, validation_episode_metrics
from megarl.rollout.failures import RewardFailures
from megarl.rollout.fleet import Fleet, RemoteFleet
from megarl.rollout.ledger import Ledger, Problem, Tally, new_groups
from megarl.rollout.order import VALIDATION_EPOCH, Order
from megarl.rollout.own_groups import OwnGroups
from megarl.rollout.remote.scheduler import ThreadScheduler
from megarl.rollout.replay import replayed_samples
from megarl.rollout.scheduler import LockstepScheduler, Parts, Scheduler
from megarl.rollout.start import start_rewards
from megarl.supervised import demonstrator_of


class Rollouts(NamedTuple):
    """What a step trains on."""

    held: list[Sample]  # on this rank
    unfiltered: Unfiltered | None = None  # with dynamic sampling


class Validation(NamedTuple):
    """What one pass over `data.val` gave."""

    held: list[Sample]  # on this rank
    metrics: Metrics


class _Phases(NamedTuple):
    """The names under which a wait for samples is timed."""

    generating: str
    scoring: str  # while only rewards are outstanding


_TRAINING_PHASES = _Phases("gen", "reward")
_VALIDATION_PHASES = _Phases("testing", "testing")


class _Activity(Enum):
    """What the samples that the trainer waits for are doing."""

    GENERATING = auto()
    SCORING = auto()
    DONE = auto()


class RolloutManager:
    """Supplies the scored samples of each step and each validation.

    It owns the position in the training data. All ranks make the same calls.
    """

    def __init__(
        self,
        job: Job,
        fleet: Fleet | None,
        world: World,
        monitor: Monitor,
        sync: Callable[[], None] = lambda: None,
        reward_model: Model | None = None,
    ) -> None:
        """`fleet` is None if the job needs no engine. `sync` is as for `ThreadScheduler`."""
        self._job = job
        self._fleet = fleet
        self._world = world
        self._monitor = monitor
        config = job.config
        settings = config.rollout
        self._sampler = Sampler(
            job.train,
            config.run.seed,
            config.data.shuffle,
            job.total_prompts,
            job.epoch_prompts,
            config.data.weights,
        )
        self._courses: list[Course] = []  # of the step's episodes here, with those that it drops
        self.trained = 0  # prompts that steps have used up
        self._backlog = Backlog(
            self._sampler, settings.prompts_per_step, settings.max_staleness, job.steps
        )
        self._filter = GroupFilter(config.algorithm.dynamic_sampling, settings.prompts_per_step)
        self._ledger = Ledger()
        self._admission = Admission(config, self._backlog, self._filter, self._ledger)
        self._failures = RewardFailures(config.reward, world, monitor)
        self._episode_failures = EpisodeFailures(settings, monitor)
        if fleet:
            scorer = Scorer(config.reward, is_optional=config.algorithm.distills)
            self._grader = Grader(config.reward, scorer, start_rewards(config, world), reward_model)
            self._own = OwnGroups(job, fleet, self._grader, world.pulse, self._make_order)
            parts = Parts(settings, world, monitor, self._own, self._ledger, self._admission)
            self.scheduler: Scheduler
            if fleet.remote:
                self.scheduler = ThreadScheduler(parts, cast(RemoteFleet, fleet), sync)
            else:
                self.scheduler = LockstepScheduler(parts, fleet)

    def close(self) -> None:
        if self._fleet:
            self.scheduler.close()
            self._grader.close()

    def state(self) -> dict[str, Any]:
        """The position in the data. Groups under way are saved as prompts, and start again."""
        with self.scheduler.lock if self._fleet else nullcontext():
            position = self._sampler.position
            pending = self._backlog.pending + self._sampler.again
        trained = position - len(pending)
        return {"prompts": {"trained": trained, "position": position, "pending": pending}}

    def restore(self, state: dict[str, Any]) -> None:
        """Continues from a saved `state`."""
        prompts = state["prompts"]
        self._sampler.position = prompts["position"]
        self._sampler.again = sorted(prompts["pending"])
        self.trained = prompts["trained"]

    def pause(self) -> None:
        """Stops the engines that share the trainer's GPUs, until the next `load_weights`."""
        if self._fleet:
            self._fleet.pause()

    def load_weights(
        self,
        buckets: Iterable[dict[str, Tensor]],
        version: int,
        experts: ExpertSource | None = None,
    ) -> None:
        """Gives the engines the weights that `version` finished steps have made."""
        assert self._fleet is not None
        self._fleet.load_weights(buckets, version, experts)
        with self.scheduler.lock:
            self._backlog.set_version(version)

    def samples(self, step: int, stage: Stage) -> Rollouts:
        """This rank's part of the step's scored samples."""
        job = self._job
        config = job.config
        if job.replay:
            with self._monitor.phase("gen"):
                return Rollouts(replayed_samples(job.replay[step - 1], job, self._world))
        self._monitor.add({"training/epoch": self.trained // job.epoch_prompts})
        if config.algorithm.supervised:
            with self._monitor.phase("gen"):
                groups = self._sampler.take_groups(config.rollout.prompts_per_step)
                self.trained += len(groups)
                return Rollouts(self._demonstrations(self._sampler, groups, version=step - 1))
        if config.rollout.max_staleness:
            orders = self._take_ready_groups(stage)
        elif config.algorithm.dynamic_sampling.metric:
            orders = self._generate_informative_groups(stage)
        else:
            orders, _ = self._generate_groups(stage, config.rollout.prompts_per_step)
        with self.scheduler.lock:
            own = self.state()["prompts"]["trained"], self._filter.end_step()
        self.trained, unfiltered = self.scheduler.ask(lambda: own)
        if unfiltered:
            self._monitor.add(unfiltered.metrics)
        if config.rollout.has_episodes:
            self._monitor.add(episode_metrics(self._courses, self._world))
            self._courses = []
        if self._fleet and self._fleet.remote:
            self._monitor.add({"rollout/replica_restarts": self._fleet.restarts})
        held = _held(orders)
        if config.algorithm.has_greedy_baseline:
            held = with_baselines(held, self._world)
        return Rollouts(held, unfiltered)

    def validate(self, stage: Stage) -> Validation:
        """Generates and scores responses to `data.val`, all with one version of the weights."""
        job = self._job
        settings = job.config.eval
        ids = [-1 - group for group in range(len(job.val))]
        max_tokens = settings.max_response_tokens or stage.tokens
        self._complete(new_groups(ids, settings.samples_per_prompt, max_tokens), of_validation=True)
        orders, _ = self._collect(ids, "val-aux")
        held = _held(orders)
        summaries = summarise(held, self._world)
        metrics = self._validation_metrics(summaries)
        if job.config.rollout.has_episodes:
            courses = [course for order in orders for course in order.courses]
            metrics |= validation_episode_metrics(courses, self._world)
        return Validation(held, metrics)

    def _validation_metrics(self, summaries: Summaries) -> Metrics:
        config = self._job.config
        if config.algorithm.distills:  # a source may have no reward at all
            sources = summaries.column("source")
            summaries = summaries.only(np.isin(sources, sources[~summaries.column("left_out")]))
        return validation_metrics(summaries, config.eval.samples_per_prompt)

    def held_out(self, advance: Advance) -> Iterator[list[Sample]]:
        """This rank's part of the held-out chats, as many at a time as a step takes."""
        rows = self._job.held_out
        sampler = Sampler(rows, seed=0, shuffle=False, total=len(rows))
        while sampler.left:
            groups = sampler.take_groups(self._job.config.rollout.prompts_per_step)
            yield self._demonstrations(sampler, groups, version=0)
            advance(len(groups))

    def _demonstrations(self, sampler: Sampler, groups: list[int], version: int) -> list[Sample]:
        """The samples of this rank's share of the rows."""
        demonstrator = demonstrator_of(self._job.config, self._job.tokenizer)
        return [
            sample
            for draw in map(sampler.draw, groups[self._world.rank :: self._world.size])
            for sample in demonstrator.samples(draw.prompt.row, draw.group, version)
        ]

    def _make_order(self, order_id: int, size: int, max_tokens: int) -> Order:
        """Reads and tokenises a group's prompt."""
        job = self._job
        config = job.config
        settings = config.eval if order_id < 0 else config.rollout
        sampling = Sampling(
            max_tokens=max_tokens,
            stop_ids=job.tokenizer.stop_ids,
            temperature=settings.temperature,
            top_p=settings.top_p,
            top_k=settings.top_k,
        )
        has_episodes = config.rollout.has_episodes
        if order_id < 0:
            group = -1 - order_id
            draw = Draw(job.val[group], group, VALIDATION_EPOCH)
            return Order(draw, size, sampling, has_episodes=has_episodes)
        draw = self._sampler.draw(order_id)
        shape_reward = partial(self._shape_reward, max_tokens)
        has_greedy = config.algorithm.has_greedy_baseline
        return Order(draw, size, sampling, shape_reward, has_episodes, has_greedy)

    def _shape_reward(self, max_tokens: int, sample: Sample) -> None:
        """Applies the configured shaping, and keeps the plain reward as the extra `score`."""
        settings = self._job.config.reward
        if settings.shapes:
            sample.extras["score"] = sample.reward
            tokens = max(len(line.response_ids) for line in sample.lines)  # as the limit counts
            sample.reward = shaped(sample.reward, tokens, max_tokens, settings)

    def _collect(self, ids: list[int], prefix: str) -> tuple[list[Order], Tally]:
        """Counts the failures of scored groups. Returns this rank's of them, and all in numbers."""
        tally = self.scheduler.ask(lambda: self._ledger.take(ids))
        self._failures.record(tally, prefix)
        self._episode_failures.warn(tally.problems)
        return self._own.release(ids), tally

    def _use_up(self, ids: list[int]) -> tuple[list[Order], Tally]:
        """Collects groups for the step, whether it trains on them or not."""
        orders, tally = self._collect(ids, "reward")
        self._courses += [course for order in orders for course in order.courses]
        return orders, tally

    def _check_failures(self, problems: Sequence[Problem], total: int) -> None:
        self._failures.check(problems, total)
        if self._world.rank == 0:
            self._episode_failures.check(problems, total)

    def _generate_groups(self, stage: Stage, prompts: int) -> tuple[list[Order], Tally]:
        """Generates and scores a group for each of the next `prompts` prompts."""
        ids = self._sampler.take_groups(prompts)
        self._complete(training_groups(ids, stage, self._job.config), of_validation=False)
        return self._use_up(ids)

    def _generate_informative_groups(self, stage: Stage) -> list[Order]:
        """Generates rounds of new groups, until enough of them pass dynamic sampling's filter."""
        missing = wanted = self._job.config.rollout.prompts_per_step
        kept: list[Order] = []
        last_round: list[Order] = []
        while missing and self._sampler.left:
            self._filter.check_round_limit()
            last_round, tally = self._generate_groups(stage, self._filter.prompts_per_round)
            informative = tally.groups["id"][self._filter.select(tally.groups)][:missing]
            missing -= len(informative)
            kept += _among(last_round, informative.tolist())
        if missing == wanted:  # the prompts have ended, and the last step trains on what it has
            return last_round
        return kept

    def _complete(self, groups: Rows, of_validation: bool) -> None:
        """Starts the groups, and waits until all their responses are scored."""
        total = int(groups["size"].sum())
        before = self.scheduler.generated(of_validation)

        def is_done() -> bool:
            # A judge that hangs needn't time out for all.
            self._check_failures(self._ledger.problems(of_validation), total)
            return self.scheduler.is_done(of_validation)

        def progress() -> int:
            return self.scheduler.generated(of_validation) - before

        self.scheduler.add(groups)
        phases = _VALIDATION_PHASES if of_validation else _TRAINING_PHASES
        self._wait(is_done, progress, total, phases)

    def _take_ready_groups(self, stage: Stage) -> list[Order]:
        """Waits for a step's groups: the first to be ready, unless an older one would expire."""
        wanted = self._job.config.rollout.prompts_per_step
        samples_per_step = wanted * (stage.samples_per_prompt or 1)
        groups = StepGroups([], [])

        def is_done() -> bool:
            nonlocal groups
            self._admission.stage = stage
            problems = self._ledger.problems(of_validation=False)
            self._check_failures(problems, max(self._ledger.samples, samples_per_step))
            groups = self._admission.take() or groups
            return bool(groups.taken)

        def progress() -> int:
            return min(self._admission.ready, wanted)

        self._wait(is_done, progress, wanted, _TRAINING_PHASES)
        taken, dropped = self.scheduler.ask(lambda: groups)
        orders, _ = self._use_up(taken + dropped)
        return _among(orders, taken)

    def _wait(
        self, is_done: Callable[[], bool], progress: Callable[[], int], total: int, phases: _Phases
    ) -> None:
        """Waits until `is_done`, shows `progress` out of `total`, and times each of the phases."""
        shown = 0
        activity = _Activity.GENERATING

        def changed_activity(advance: Advance) -> _Activity | None:
            nonlocal shown
            reached = progress()
            if reached > shown:
                advance(reached - shown)
                shown = reached
            if is_done():
                return _Activity.DONE
            current = _Activity.SCORING if self.scheduler.only_scoring() else _Activity.GENERATING
            return None if current is activity else current

        while activity is not _Activity.DONE:
            if activity is _Activity.GENERATING:
                phase = self._monitor.phase(phases.generating, total - shown)
            else:
                phase = self._monitor.phase(phases.scoring)
            with phase as advance:
                activity = self.scheduler.wait_for(partial(changed_activity, advance))
        with self._monitor.timed(phases.scoring):  # so that the tag is there at every step
            pass


def _among(orders: Sequence[Order], ids: list[int]) -> list[Order]:
    chosen = set(ids)
    return [order for order in orders if order.id in chosen]


def _held(orders: Sequence[Order]) -> list[Sample]:
    """The orders' samples on this rank, in the order of their keys and not of their finishing."""
    samples = [sample for order in orders for sample in order.held]
    return sorted(samples, key=lambda sample: sample.key)
