"""The checks of `megarl verify`. Every rank runs them, and rank 0 also holds the plain model.

The engine samples from the checkpoint. Then every tensor of the actor is perturbed, which sets
it apart from the reference and from the engine, and the update and a sync run as in training.
A model with experts follows the engine's routes, whatever the recipe says.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from megarl.algorithms.advantages import grpo
from megarl.algorithms.objective import TEACHER_KL
from megarl.config.teacher import TEACHER
from megarl.data.prompts import Prompt
from megarl.data.sample import ROUTES, Floats, Sample
from megarl.data.sampler import Draw
from megarl.data.summaries import summarise
from megarl.engines.engine import Sampling
from megarl.models.entry import Entry, Weight
from megarl.models.ownership import Place, held, in_shard, in_tensor
from megarl.reshard.stream import stream_weights
from megarl.rewards.response import Response
from megarl.rollout.fleet import generate_unscored
from megarl.rollout.order import Order
from megarl.teaching import teacher_folder
from megarl.trainer import Trainer
from megarl.training.adapted_network import AdaptedNetwork
from megarl.training.batch import Update
from megarl.training.network import Network
from megarl.training.teachers import graded_by
from megarl.verify.adapters import PlainAdaptedModel, perturbed_factor
from megarl.verify.oracle import ROUNDING_FACTOR, Oracle
from megarl.verify.plain import Expected, PlainModel, PlainTeachers, perturb
from megarl.verify.replay import context_weights, share_differing
from megarl.verify.report import Check, first_failure_or_worst
from megarl.verify.sizing import PROMPT_TOKENS, RESPONSE_TOKENS

_MIN_ROUTES_LIMIT = 1e-2  # near-ties fall either way even in float32
_SPARE_TIES = 5  # among few choices, the plain model may meet none by chance
_PACKS_PER_RANK = 4
_SCORE_LIMITS = {torch.float32: 1e-4, torch.bfloat16: 5e-2}  # of a reward model, whose logit rounds

Shards = Sequence[tuple[Entry, Tensor]]


class Verifier:
    """Runs one update and one weight sync on a trainer, and compares each result."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._world = trainer.world
        self._network = trainer.roles.actor.network
        self._plain: PlainModel | None = None
        self._adapters = trainer.job.adapters.get("actor")
        if self._world.rank == 0:
            plain = partial(PlainAdaptedModel, self._adapters) if self._adapters else PlainModel
            self._plain = plain(
                trainer.job.folder,
                trainer.job.spec,
                self._network.dtype,
                trainer.config.rollout.temperature,
                self._world.device,
                trainer.config.model.train_tower,
            )
        self._teachers = self._plain_teachers() if self._plain and trainer.job.teachers else None

    def _plain_teachers(self) -> PlainTeachers:
        job = self._trainer.job
        config = self._trainer.config
        by_path = {}
        for path, teacher in zip(config.teacher.paths, job.teachers, strict=True):
            by_path[path] = PlainModel(
                teacher_folder(config, path, weights=True),
                replace(teacher.spec, vocab=job.spec.vocab),
                self._network.dtype,
                config.rollout.temperature,
                self._world.device,
            )
        return PlainTeachers(config.teacher, by_path)

    def run(self) -> list[Check]:
        """Returns all the checks, on every rank."""
        trainer = self._trainer
        trainer.sync_engine(0)
        samples = self._generate()
        trainer.rest_engine()
        self._perturb()

        checks = [self._check_gathered_weights()]
        oracle = self._plain_update(samples)
        checks += self._check_update(samples, oracle)
        if trainer.job.spec.router:
            checks += self._check_routing(samples, oracle)

        trainer.sync_engine(0)
        checks.append(self._check_engine_weights())
        samples = self._generate()
        checks += self._check_engine_logprobs(samples, oracle)
        checks += self._check_reward_model(samples)
        return self._world.broadcast(checks)

    def _check_reward_model(self, samples: list[Sample]) -> list[Check]:
        """Checks that padded batches score as each conversation does alone."""
        job = self._trainer.job
        model = self._trainer.reward_model
        if model is None or self._world.rank != 0:
            return []
        prompts = job.train or job.val
        responses = []
        for sample in samples:
            row = prompts[sample.key.group % len(prompts)].row
            responses.append(Response(row, job.tokenizer.decode_response(sample.response_ids)))
        scores = [*model(responses), *(model([response])[0] for response in responses)]
        values = [score.value if score.status == "ok" else np.nan for score in scores]
        together, alone = np.reshape(values, (2, -1))
        error = float(np.abs(together - alone).mean() / max(np.abs(alone).mean(), 1))
        return [Check("reward model", "relative", error, _SCORE_LIMITS[self._network.dtype])]

    def _perturb(self) -> None:
        if isinstance(self._network, AdaptedNetwork) and self._adapters:
            self._network.fill(partial(perturbed_factor, self._adapters))
            return
        for entry, parameter in self._network.parameters:
            if not entry.buffer:
                parameter.data.copy_(perturb(parameter))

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
            if not prompt.images:
                prompt = Prompt(prompt.row, prompt.ids[-PROMPT_TOKENS:])
            draw = Draw(prompt, group, epoch=0)
            orders.append(Order(draw, settings.samples_per_prompt, sampling))
        samples = generate_unscored(trainer.fleet, orders, self._world, trainer.config.run.seed)

        random = np.random.default_rng(0)
        for sample in samples:
            length = random.integers(1, max_tokens + 1)
            sample.response_ids = sample.response_ids[:length]
            sample.logprobs = sample.logprobs[:length]
            if ROUTES in sample.inputs:
                sample.inputs[ROUTES] = sample.inputs[ROUTES][: len(sample.prompt_ids) + length - 1]
            sample.reward = random.normal()
            sample.data_source = prompts[sample.key.group % len(prompts)].row.data_source
        return samples

    def _check_update(self, samples: list[Sample], oracle: Oracle | None) -> list[Check]:
        """Returns, on rank 0, the checks of an update."""
        actor = self._trainer.roles.actor
        reference = self._trainer.roles.by_name["reference"].network
        expected = (oracle.exact.reference, oracle.exact.logprobs) if oracle else ([], [])
        reference_logprobs, actor_logprobs = self._world.broadcast(expected)
        reference_gap = self._logprob_gap(reference, samples, reference_logprobs)
        actor_gap = self._logprob_gap(self._network, samples, actor_logprobs)

        update = self._pack(samples)
        reference.score(update.packs, "reference")
        teachers = self._trainer.roles.teachers
        if teachers and not teachers.settings.is_exact:
            for role, network in teachers.networks.items():
                if packs := graded_by(role, update.packs):
                    network.score(packs, TEACHER)
        metrics = actor.compute_gradients(update)
        norm = actor.gradient_norm()
        gradients = actor.gradient_shards()
        gradient_checks = self._check_each_gradient(gradients, oracle)
        copies_check = self._check_gradient_copies(gradients)
        if oracle is None:
            return []

        gap_limit = oracle.gap_limit(oracle.exact.logprobs, oracle.rounded.logprobs)
        teacher_checks = [oracle.check_teacher_kl(metrics[TEACHER_KL])] if self._teachers else []
        return [
            Check("reference log-probs", "mean gap", reference_gap, gap_limit),
            Check("actor log-probs", "mean gap", actor_gap, gap_limit),
            *teacher_checks,
            oracle.check_loss(metrics["actor/loss"]),
            first_failure_or_worst(gradient_checks),
            oracle.check_gradient_norm(norm),
            copies_check,
        ]

    def _check_routing(self, samples: list[Sample], oracle: Oracle | None) -> list[Check]:
        """Checks the experts that the engine chose, and those that the actor chooses by itself."""
        expected = self._world.broadcast(oracle.exact.unrouted if oracle else [])
        gap = self._logprob_gap(self._network, _without_routes(samples), expected)
        if oracle is None:
            return []
        exact = oracle.exact
        routes = [sample.inputs[ROUTES] for sample in samples]
        weights = context_weights(samples)
        share = share_differing(routes, exact.preferred, weights)
        rounding = share_differing(oracle.sampled.preferred, exact.preferred, weights)
        choices = float(weights.sum()) * routes[0].shape[1]
        share_limit = max(ROUNDING_FACTOR * rounding + _SPARE_TIES / choices, _MIN_ROUTES_LIMIT)
        gap_limit = oracle.gap_limit(exact.unrouted, oracle.rounded.unrouted)
        return [
            Check("engine routes", "share unequal", share, share_limit),
            Check("actor without replay", "mean gap", gap, gap_limit),
        ]

    def _check_engine_logprobs(self, samples: list[Sample], oracle: Oracle | None) -> list[Check]:
        """Compares the engine's log-probs with the actor's."""
        logprobs = [sample.logprobs for sample in samples]
        gap = self._logprob_gap(self._network, samples, logprobs)
        unrouted_gap = None
        if self._trainer.job.spec.router:
            unrouted_gap = self._logprob_gap(self._network, _without_routes(samples), logprobs)
        if oracle is None:
            return []
        limit = oracle.gap_limit(oracle.exact.logprobs, oracle.sampled.logprobs)
        checks = [Check("engine log-probs", "mean gap", gap, limit)]
        if unrouted_gap is not None:
            limit = oracle.gap_limit(oracle.exact.unrouted, oracle.sampled.unrouted)
            checks.append(Check("engine without replay", "mean gap", unrouted_gap, limit))
        return checks

    def _plain_update(self, samples: list[Sample]) -> Oracle | None:
        """What the update should give. Only rank 0 knows."""
        if self._plain is None:
            return None
        advantages = _advantages(samples).tolist()
        config = self._trainer.config
        plain = self._plain

        @cache
        def expect(dtype: torch.dtype, fp8: bool) -> Expected:
            return plain.expect(samples, advantages, config.algorithm, dtype, self._teachers, fp8)

        return Oracle(
            exact=expect(torch.float32, False),
            rounded=expect(self._network.dtype, config.model.fp8),
            sampled=expect(self._network.dtype, config.has_fp8),
            dtype=self._network.dtype,
            trains_in_fp8=config.model.fp8,
        )

    def _check_each_gradient(self, gradients: Shards, oracle: Oracle | None) -> list[Check]:
        whole = self._whole_tensors(gradients)
        if oracle:
            return oracle.check_each_gradient(whole, self._trainer.job.spec.tower)
        for _ in whole:  # the other ranks only take part in the stream
            pass
        return []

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
        weights = self._whole_tensors(self._network.model_shards(), merged=True)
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
        tokens = int(batch.tokens.sum())
        budget = tokens // (_PACKS_PER_RANK * trainer.job.layout.dp) + 1
        packer = replace(trainer.packer, budget=min(budget, trainer.packer.budget))
        return packer(own, batch, _advantages(samples)).updates[0]

    def _whole_tensors(
        self, shards: Sequence[tuple[Entry, Weight]], merged: bool = False
    ) -> Iterator[tuple[str, Tensor]]:
        """Gathers shards as a weight sync does. Every rank must run it to its end.

        With adapters, the shards are theirs, unless they are the `merged` weights.
        """
        table = None if merged else self._network.table
        trainer = self._trainer
        bucket_bytes = int(trainer.config.memory.bucket_mib * 2**20)
        for bucket in stream_weights(
            shards, trainer.job.spec, trainer.groups, bucket_bytes, table=table
        ):
            yield from bucket.items()


def _advantages(samples: Sequence[Sample]) -> np.ndarray:
    rewards = [sample.reward for sample in samples]
    groups = [sample.key.group for sample in samples]
    return grpo(rewards, groups)


def _without_routes(samples: Sequence[Sample]) -> list[Sample]:
    return [replace(sample, inputs={}) for sample in samples]
