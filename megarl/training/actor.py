"""The policy's gradient: the fused head with the objective inside it."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from itertools import groupby

import torch
from torch import Tensor

from megarl.algorithms.objective import (
    CLIPS,
    ENTROPY,
    GAPS,
    PER_TOKEN,
    STALE_GAP,
    STALE_SHARE,
    WEIGHTED,
    Objective,
)
from megarl.config.algorithm import Algorithm, Optimizer
from megarl.config.memory import Memory
from megarl.data.packing import Pack
from megarl.kernels.head import Scores
from megarl.kernels.head_torch import Factors
from megarl.monitor.progress import Advance
from megarl.training.batch import Update
from megarl.training.expert_load import ExpertLoad
from megarl.training.learner import Guards, Learner
from megarl.training.network import Network
from megarl.training.responses import PackResponses, joined
from megarl.training.teachers import Teachers

_PACKS_PER_STAGE = 4  # that keep a pipeline full


class Actor(Learner):
    """The policy, trained on the algorithm's objective."""

    role = "actor"

    def __init__(
        self,
        network: Network,
        algorithm: Algorithm,
        settings: Optimizer,
        memory: Memory | None = None,
        guards: Guards | None = None,
    ) -> None:
        if algorithm.freeze_router:
            network.freeze_routers()
        super().__init__(network, settings, memory, guards)
        self._expert_load = None
        if network.routes:
            network.routes.records = algorithm.routing_replay == "trainer"
            self._expert_load = ExpertLoad(network, network.routes, algorithm)
        # Only for the exact KL: the estimators read the reference's log-probs from the packs.
        self.reference: Network | None = None
        self.objective = Objective(algorithm)
        self._exact_teachers: Teachers | None = None

    def learn_from(self, teachers: Teachers) -> None:
        """Adds the teachers' term to the loss."""
        self.objective = Objective(self.objective.settings, teachers.settings)
        if teachers.settings.is_exact:
            self._exact_teachers = teachers

    def work_metrics(self, updates: Sequence[Update]) -> dict[str, float]:
        passes = (2.0 if self.reference else 1.0) + self.network.backward_passes
        flops = passes * sum(update.flops for update in updates)
        if self._exact_teachers:
            flops += sum(self._exact_teachers.flops(self.network, update) for update in updates)
        computed = sum(update.computed_tokens for update in updates)
        tokens = sum(update.response_tokens for update in updates)
        return {
            "training/updates": len(updates),
            "perf/update_tflop": flops / 1e12,
            "perf/skipped_token_ratio": 1 - computed / tokens,
        }

    def _prepare(self, update: Update) -> None:
        if self._expert_load:
            self._expert_load.prepare(update)
        if self.objective.settings.importance.normalize:
            self.objective.mean_importance = self._mean_importance(update)
        if update.has_episode_lines:
            self._add_episode_figures(update)

    def _accumulate(self, update: Update, advance: Advance) -> Tensor:
        with self._expert_load.measuring() if self._expert_load else nullcontext():
            return self._run_packs(update, advance)

    def _run_packs(self, update: Update, advance: Advance) -> Tensor:
        network = self.network
        algorithm = self.objective.settings
        sums = torch.zeros(len(WEIGHTED + PER_TOKEN), dtype=torch.float64, device=network.device)
        ahead: list[Factors] = []  # the frozen network's logits of the next packs
        teachers = self._exact_teachers
        old_logprobs: list[tuple[Pack, Tensor]] = []  # kept for the later epochs

        def finish(pack: Pack, hidden: Tensor) -> Tensor:
            columns = {name: network.upload(values) for name, values in pack.columns.items()}
            targets = network.upload(pack.targets)
            on_policy = "old" not in columns  # then this pass is the old policy's
            if self.objective.needs_sequences(on_policy) and not update.has_episode_lines:
                scored = network.head().score(hidden, targets).logprobs
                numbers = network.upload(pack.responses)
                responses = PackResponses(numbers, len(pack.bounds), network.groups.cp)
                columns |= self.objective.by_response(scored, columns, responses)
            logprobs = torch.empty_like(columns["weight"])

            def loss(scores: Scores, rows: slice) -> Tensor:
                chunk = {name: values[rows] for name, values in columns.items()}
                value, figures = self.objective(*scores, chunk)
                sums.add_(figures)
                logprobs[rows] = scores.logprobs.detach()
                return value

            reference = ahead.pop(0) if ahead else columns.get("reference")
            head = (
                teachers.head(network, pack) if teachers else network.head(algorithm.kl.estimator)
            )
            gradient = head.backward(hidden, targets, loss, network.head_grad(), reference)
            if algorithm.epochs > 1 and on_policy:
                old_logprobs.append((pack, logprobs.to("cpu", non_blocking=True)))
            return (hidden * gradient).sum()  # has the loss's gradient, though not its value

        for packs in self.windows(update.packs) if teachers or self.reference else [update.packs]:
            frozen = teachers.of(packs[0]) if teachers else self.reference
            if frozen:
                ahead += frozen.factors(packs)
            with torch.enable_grad():
                network.run(self.replicas, packs, finish, advance)
        if old_logprobs:
            network.wait()
        for pack, old in old_logprobs:
            pack.columns["old"] = old.numpy().copy()
        return sums

    def _add_episode_figures(self, update: Update) -> None:
        """Gives the packs the loss's figures of whole responses, whose lines no one pack holds."""
        groups = self.network.groups
        has_old = any(groups.world.gather("old" in update.packs[0].columns))  # on the last stage
        if not self.objective.needs_sequences(on_policy=not has_old):
            return
        self.network.score(update.packs, "current", lambda _: groups.world.pulse.tick())
        if groups.pp.rank() < groups.layout.pp - 1:
            return
        columns, responses = joined(update, groups)
        sizes = [len(pack.rows) for pack in update.packs]
        for name, rows in self.objective.by_response(
            columns["current"], columns, responses
        ).items():
            for pack, own in zip(update.packs, rows.split(sizes), strict=True):
                pack.columns[name] = own.numpy()

    def _mean_importance(self, update: Update) -> float:
        """The mean of the update's importance weights over all ranks, or 1 if all are 0."""
        network = self.network
        groups = network.groups
        column = "old"
        if self.objective.settings.old_logprobs == "engine":
            column = "current"
            network.score(update.packs, column)
        sums = torch.zeros(2, dtype=torch.float64)
        if groups.pp.rank() == groups.layout.pp - 1:
            columns, responses = joined(update, groups)
            sums = self.objective.importance_sums(columns[column], columns, responses)
        total, count = groups.world.stack(sums.numpy()).sum(0)  # TP's copies cancel
        return float(total / count) if total > 1e-8 * count else 1.0

    def _metrics(self, totals: Tensor, update: Update) -> dict[str, float]:
        totals[len(WEIGHTED) :] /= update.computed_tokens
        metrics = dict(zip(WEIGHTED + PER_TOKEN, totals.tolist(), strict=True))
        # Skipped tokens never clip. They count in the entropy too, or its collapse would be hidden.
        for tag in (*CLIPS, ENTROPY):
            metrics[tag] *= update.computed_tokens / update.response_tokens
        metrics[ENTROPY] += update.skipped_entropy / update.response_tokens

        stale = metrics[STALE_SHARE]
        shares = dict.fromkeys(GAPS, 1 - stale) | {STALE_GAP: stale}
        for tag, share in shares.items():
            gap = metrics.pop(tag)
            # With the engine as the old policy, the gap would compare it with itself.
            if share and update.old != "engine":
                metrics[tag] = gap / share
        if not stale:
            del metrics[STALE_SHARE]
        metrics = self.objective.measured(metrics)
        if self._expert_load:
            metrics |= self._expert_load.metrics(update)
            metrics["actor/loss"] += self._expert_load.loss(metrics)
        return metrics

    def windows(self, packs: Sequence[Pack]) -> Iterator[Sequence[Pack]]:
        """Cuts the packs into the runs by which the other model of an exact KL goes ahead.

        Each has one teacher, and is just long enough to keep a pipeline full. A teacher's last
        one takes the remainder.
        """
        stages = self.network.groups.layout.pp
        size = 1 if stages == 1 else _PACKS_PER_STAGE * stages
        for _, of_teacher in groupby(packs, lambda pack: pack.teacher):
            waiting = list(of_teacher)
            while len(waiting) >= 2 * size:
                yield waiting[:size]
                waiting = waiting[size:]
            yield waiting
