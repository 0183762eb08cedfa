"""The checks of `megarl verify`. Every rank runs them, and rank 0 also holds the plain model.

The engine samples from the checkpoint. Then every tensor of the actor is perturbed, which sets
it apart from the reference and from the engine, and the update and a sync run as in training.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megarl.algorithms.advantages import grpo
from megarl.data.prompts import Prompt
from megarl.data.sample import Floats, Sample
from megarl.data.sampler import Draw
from megarl.engines.engine import Sampling
from megarl.models.entry import Entry
from megarl.models.ownership import Place, held, in_shard, in_tensor
from megarl.reshard.stream import stream_weights
from megarl.rollout.fleet import generate_unscored
from megarl.rollout.manager import summarise
from megarl.rollout.order import Order
from megarl.trainer import Trainer
from megarl.training.batch import Update
from megarl.training.network import Network
from megarl.verify.plain import Expected, PlainModel, perturb
from megarl.verify.report import Check, first_failure_or_worst
from megarl.verify.sizing import PROMPT_TOKENS, RESPONSE_TOKENS

# A limit is this many times the error that rounding causes in transformers itself.
ROUNDING_FACTOR = 3
MIN_LIMITS = {torch.float32: 1e-4, torch.bfloat16: 1e-2}
_MIN_LOSS_SCALE = 1e-2  # an on-policy loss can be near 0, where a relative error means nothing
_PACKS_PER_RANK = 4

Shards = Sequence[tuple[Entry, Tensor]]


class _Oracle(NamedTuple):
    """The plain model's update, in float32 and in the trainer's dtype."""

    exact: Expected
    rounded: Expected


class Verifier:
    """Runs one update and one weight sync on a trainer, and compares each result."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._world = trainer.world
        self._network = trainer.roles.actor.network
        self._plain: PlainModel | None = None
        if self._world.rank == 0:
            self._plain = PlainModel(
                trainer.job.folder,
                trainer.job.spec.layers,
                trainer.job.spec.window,
                self._network.dtype,
                trainer.config.rollout.temperature,
                self._world.device,
            )

    def run(self) -> list[Check]:
        """Returns all the checks, on every rank."""
        trainer = self._trainer
        trainer.sync_engine(0)
        samples = self._generate()
        trainer.rest_engine()
        for _, parameter in self._network.parameters:
            parameter.data.copy_(perturb(parameter))

        checks = [self._check_gathered_weights()]
        update_checks, gap_limit = self._check_update(samples)
        checks += update_checks

        trainer.sync_engine(0)
        checks.append(self._check_engine_weights())
        samples = self._generate()
        gap = self._logprob_gap(self._network, samples, [sample.logprobs for sample in samples])
        checks.append(Check("engine log-probs", "mean gap", gap, gap_limit))
        return self._world.broadcast(checks)

    def _generate(self) -> list[Sample]:
        """Responses of random lengths and rewards to the recipe's prompts. Every rank gets all."""
        trainer = self._trainer
        assert trainer.fleet is not None
        settings = trainer.config.rollout
        prompts = trainer.job.train or trainer.job.val
        max_tokens = min(RESPONSE_TOKENS, settings.stages[0].tokens)
        sampling = Sampling(max_tokens, stop_ids=(), temperature=settings.temperature)
        orders = []
        for group in range(settings.prompts_per_step):
            prompt = prompts[group % len(prompts)]
            shortened = Prompt(prompt.row, prompt.ids[-PROMPT_TOKENS:])
            draw = Draw(shortened, group, epoch=0)
            orders.append(Order(draw, settings.samples_per_prompt, sampling))
        samples = generate_unscored(trainer.fleet, orders, self._world, trainer.config.run.seed)

        random = np.random.default_rng(0)
        for sample in samples:
            length = random.integers(1, max_tokens + 1)
            sample.response_ids = sample.response_ids[:length]
            sample.logprobs = sample.logprobs[:length]
            sample.reward = random.normal()
        return samples

    def _check_update(self, samples: list[Sample]) -> tuple[list[Check], float]:
        """Returns, on rank 0, the checks of an update and the limit on a gap in log-probs."""
        actor = self._trainer.roles.actor
        reference = self._trainer.roles.by_name["reference"].network
        oracle = self._plain_update(samples)
        expected = (oracle.exact.reference, oracle.exact.logprobs) if oracle else ([], [])
        reference_logprobs, actor_logprobs = self._world.broadcast(expected)
        reference_gap = self._logprob_gap(reference, samples, reference_logprobs)
        actor_gap = self._logprob_gap(self._network, samples, actor_logprobs)

        update = self._pack(samples)
        reference.score(update.packs, "reference")
        loss = actor.compute_gradients(update)["actor/loss"]
        norm = actor.gradient_norm()
        gradients = actor.gradient_shards()
        gradient_checks = self._check_each_gradient(gradients, oracle)
        copies_check = self._check_gradient_copies(gradients)
        if oracle is None:
            return [], 0.0

        gap_limit = self._gap_limit(oracle)
        checks = [
            Check("reference log-probs", "mean gap", reference_gap, gap_limit),
            Check("actor log-probs", "mean gap", actor_gap, gap_limit),
            self._check_loss(loss, oracle),
            first_failure_or_worst(gradient_checks),
            self._check_gradient_norm(norm, oracle),
            copies_check,
        ]
        return checks, gap_limit

    def _plain_update(self, samples: list[Sample]) -> _Oracle | None:
        """What the update should give. Only rank 0 knows."""
        if self._plain is None:
            return None
        advantages = _advantages(samples).tolist()
        algorithm = self._trainer.config.algorithm
        exact = self._plain.expect(samples, advantages, algorithm, torch.float32)
        if self._network.dtype == torch.float32:
            return _Oracle(exact, exact)
        rounded = self._plain.expect(samples, advantages, algorithm, self._network.dtype)
        return _Oracle(exact, rounded)

    def _gap_limit(self, oracle: _Oracle) -> float:
        exact = np.concatenate(oracle.exact.logprobs)
        rounded = np.concatenate(oracle.rounded.logprobs)
        return self._limit(float(np.abs(exact - rounded).mean()))

    def _check_loss(self, loss: float, oracle: _Oracle) -> Check:
        exact = oracle.exact.loss
        scale = max(abs(exact), _MIN_LOSS_SCALE)
        limit = self._limit(abs(oracle.rounded.loss - exact) / scale)
        return Check("loss", "relative", abs(loss - exact) / scale, limit)

    def _check_gradient_norm(self, norm: float, oracle: _Oracle) -> Check:
        exact = oracle.exact.gradients
        rounded = oracle.rounded.gradients
        exact_norm = _total_norm(exact.values())
        rounding = _total_norm(rounded[name].float() - exact[name] for name in rounded)
        limit = self._limit(rounding / exact_norm)
        return Check("gradient norm", "relative", abs(norm / exact_norm - 1), limit)

    def _check_each_gradient(self, gradients: Shards, oracle: _Oracle | None) -> list[Check]:
        checks = []
        for name, gradient in self._whole_tensors(gradients):
            if oracle is None:  # the other ranks only take part in the stream
                continue
            exact = oracle.exact.gradients[name].to(gradient.device)
            error = _relative_error(gradient, exact)
            limit = self._limit(_relative_error(oracle.rounded.gradients[name], exact))
            checks.append(Check("each gradient", "relative", error, limit, name))
        return checks

    def _check_gradient_copies(self, gradients: Shards) -> Check:
        """Checks that the ranks which share a norm or a tied embedding have the same gradient."""
        place = Place.of(self._trainer.groups)
        copies = defaultdict(list)
        for entry, shard in gradients:
            for piece in held(entry, place):
                copies[piece.name].append((in_tensor(entry, piece), shard[in_shard(entry, piece)]))
        unequal = []
        for name, whole in self._whole_tensors(gradients):
            if not all(whole[index].equal(values) for index, values in copies[name]):
                unequal.append(name)
        return self._count_unequal("gradient copies", unequal)

    def _check_gathered_weights(self) -> Check:
        unequal = []
        for name, weight in self._whole_tensors(self._network.parameters):
            if self._plain and not weight.cpu().equal(self._plain.weight(name)):
                unequal.append(name)
        return self._count_unequal("gathered weights", unequal)

    def _check_engine_weights(self) -> Check:
        engine = self._trainer.engine
        assert engine is not None
        weights = self._whole_tensors(self._network.parameters)
        unequal = [name for name, weight in weights if not engine.holds(name, weight)]
        return self._count_unequal("engine weights", unequal)

    def _count_unequal(self, check: str, own_names: list[str]) -> Check:
        """A check that fails if any rank names a tensor."""
        names = [name for part in self._world.gather(own_names) for name in part]
        first = names[0] if names else None
        return Check(check, "tensors unequal", len(set(names)), limit=0, tensor=first)

    def _logprob_gap(
        self, network: Network, samples: list[Sample], expected: list[Floats]
    ) -> float:
        """The mean distance of the network's log-probs from `expected`."""
        # In place of the samples' own log-probs, they reach the packs as the column `engine`.
        pairs = zip(samples, expected, strict=True)
        update = self._pack([replace(sample, logprobs=logprobs) for sample, logprobs in pairs])
        network.score(update.packs, "ours")
        total = 0.0
        if self._trainer.groups.reports:
            for pack in update.packs:
                total += float(np.abs(pack.columns["ours"] - pack.columns["engine"]).sum())
        return sum(self._world.gather(total)) / update.response_tokens

    def _pack(self, samples: list[Sample]) -> Update:
        """Makes an update of several packs a rank, so that accumulation and the pipeline work."""
        trainer = self._trainer
        own = samples[self._world.rank :: self._world.size]
        batch = summarise(own, self._world)
        tokens = sum(summary.tokens for summary in batch)
        budget = tokens // (_PACKS_PER_RANK * trainer.job.layout.dp) + 1
        packer = replace(trainer.packer, budget=min(budget, trainer.packer.budget))
        return packer(own, batch, _advantages(samples)).updates[0]

    def _whole_tensors(self, shards: Shards) -> Iterator[tuple[str, Tensor]]:
        """Gathers shards as a weight sync does. Every rank must run it to its end."""
        trainer = self._trainer
        bucket_bytes = int(trainer.config.memory.bucket_mib * 2**20)
        for bucket in stream_weights(shards, trainer.job.spec, trainer.groups, bucket_bytes):
            yield from bucket.items()

    def _limit(self, rounding_error: float) -> float:
        return max(ROUNDING_FACTOR * rounding_error, MIN_LIMITS[self._network.dtype])


def _advantages(samples: Sequence[Sample]) -> np.ndarray:
    rewards = [sample.reward for sample in samples]
    groups = [sample.key.group for sample in samples]
    return grpo(rewards, groups)


def _relative_error(tensor: Tensor, exact: Tensor) -> float:
    return float((tensor.to(exact) - exact).norm() / exact.norm().clamp(min=1e-30))


def _total_norm(tensors: Iterable[Tensor]) -> float:
    return sum(float(tensor.double().square().sum()) for tensor in tensors) ** 0.5
