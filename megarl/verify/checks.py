"""The comparisons. Every rank runs them; rank 0 holds the oracle and gets the results.

The engine samples from the checkpoint. Then every tensor of the actor is perturbed, which sets
it apart from the reference and from the engine, and the update and a sync run as in training.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from megarl.algorithms.advantages import grpo
from megarl.data.prompts import Prompt
from megarl.data.sample import Floats, Sample
from megarl.data.sampler import Draw
from megarl.engines.engine import Sampling
from megarl.models.entry import Entry
from megarl.models.ownership import Place, held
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

# A limit is this many times what rounding does to transformers itself in the trainer's dtype,
ROUNDING_FACTOR = 3
# and never less than this.
FLOORS = {torch.float32: 1e-4, torch.bfloat16: 1e-2}


class Verifier:
    def __init__(self, trainer: Trainer) -> None:
        self._t, self._world, self._network = trainer, trainer.world, trainer.roles.actor.network
        self._floor = FLOORS[self._network.dtype]
        self._plain = None
        if self._world.rank == 0:
            config, spec = trainer.config, trainer.job.spec
            self._plain = PlainModel(
                trainer.job.folder,
                spec.layers,
                spec.window,
                self._network.dtype,
                config.rollout.temperature,
                self._world.device,
            )

    def run(self) -> list[Check]:
        t = self._t
        t.sync_engine(0)
        samples = self._generate()
        t.rest_engine()
        for _, parameter in self._network.parameters:
            parameter.data.copy_(perturb(parameter))

        checks = [self._same_weights()]
        training, gap_limit = self._training(samples)
        t.sync_engine(0)
        checks += [*training, self._engine_weights()]
        samples = self._generate()
        gap = self._gap(self._network, samples, [s.logprobs for s in samples])
        checks.append(Check("engine log-probs", "mean gap", gap, gap_limit))
        return self._world.gather(checks)[0]

    def _generate(self) -> list[Sample]:
        """Ragged responses to the recipe's prompts, with made-up rewards. Every rank gets all."""
        t, random = self._t, np.random.default_rng(0)
        assert t.fleet is not None
        settings, prompts = t.config.rollout, t.job.train or t.job.val
        longest = min(RESPONSE_TOKENS, settings.stages[0].tokens)
        draws = []
        for group in range(settings.prompts_per_step):
            prompt = prompts[group % len(prompts)]
            draws.append(Draw(Prompt(prompt.row, prompt.ids[-PROMPT_TOKENS:]), group, 0))
        sampling = Sampling(longest, (), settings.temperature)
        orders = [Order(draw, settings.samples_per_prompt, sampling) for draw in draws]
        samples = generate_unscored(t.fleet, orders, self._world, t.config.run.seed)
        for s in samples:
            keep, s.reward = random.integers(1, longest + 1), random.normal()
            s.response_ids, s.logprobs = s.response_ids[:keep], s.logprobs[:keep]
        return samples

    def _training(self, samples: list[Sample]) -> tuple[list[Check], float]:
        """The checks of an update, and the limit on a gap in log-probs."""
        t, exact, rounded = self._t, None, None
        frozen = t.roles.by_name["reference"].network
        if self._plain:
            arguments = (samples, _advantages(samples).tolist(), t.config.algorithm)
            exact = rounded = self._plain.expect(*arguments, torch.float32)
            if self._network.dtype != torch.float32:
                rounded = self._plain.expect(*arguments, self._network.dtype)
        own = (exact.reference, exact.logprobs) if exact else ([], [])
        reference, logprobs = self._world.gather(own)[0]
        gaps = {
            "reference": self._gap(frozen, samples, reference),
            "actor": self._gap(self._network, samples, logprobs),
        }
        update = self._pack(samples)
        frozen.score(update.packs, "reference")
        loss = t.roles.actor.compute_gradients(update)["actor/loss"]
        norm, shards = t.roles.actor.gradient_norm(), t.roles.actor.gradient_shards()
        gradients = self._gradients(shards, exact, rounded)
        copies = self._copies_agree(shards)
        if not (exact and rounded):
            return [], 0.0

        noise = np.abs(np.concatenate(exact.logprobs) - np.concatenate(rounded.logprobs)).mean()
        gap_limit, true_norm = self._limit(float(noise)), _norm(exact)
        checks = [
            Check(f"{who} log-probs", "mean gap", gap, gap_limit) for who, gap in gaps.items()
        ]
        scale = max(abs(exact.loss), 1e-2)
        limit = self._limit(abs(rounded.loss - exact.loss) / scale)
        checks.append(Check("loss", "relative", abs(loss - exact.loss) / scale, limit))
        limit = self._limit(_norm(rounded, exact) / true_norm)
        norms = Check("gradient norm", "relative", abs(norm / true_norm - 1), limit)
        return [*checks, first_failure_or_worst(gradients), norms, copies], gap_limit

    def _gradients(
        self,
        shards: Sequence[tuple[Entry, Tensor]],
        exact: Expected | None,
        rounded: Expected | None,
    ) -> list[Check]:
        checks = []
        for name, ours in self._stream(shards):
            if exact and rounded:
                true = exact.gradients[name].to(ours.device)
                error, noise = (
                    float((x.to(true) - true).norm() / true.norm().clamp(min=1e-30))
                    for x in (ours, rounded.gradients[name])
                )
                checks.append(Check("each gradient", "relative", error, self._limit(noise), name))
        return checks

    def _copies_agree(self, shards: Sequence[tuple[Entry, Tensor]]) -> Check:
        """Norm weights and tied embeddings exist on several ranks, and must not drift apart."""
        place = Place.of(self._t.groups)
        pieces = [
            (piece, entry.dim, shard) for entry, shard in shards for piece in held(entry, place)
        ]
        differing = [
            name
            for name, whole in self._stream(shards)
            if not all(
                whole.narrow(dim, p.start, p.length).equal(shard.narrow(dim, p.offset, p.length))
                for p, dim, shard in pieces
                if p.name == name
            )
        ]
        return self._count("gradient copies", differing)

    def _same_weights(self) -> Check:
        differing = [
            name
            for name, ours in self._stream(self._network.parameters)
            if self._plain and not ours.cpu().equal(self._plain.weight(name))
        ]
        return self._count("gathered weights", differing)

    def _engine_weights(self) -> Check:
        engine = self._t.engine
        assert engine is not None
        weights = self._stream(self._network.parameters)
        return self._count(
            "engine weights", [n for n, ours in weights if not engine.holds(n, ours)]
        )

    def _count(self, name: str, differing: list[str]) -> Check:
        names = list(dict.fromkeys(n for part in self._world.gather(differing) for n in part))
        return Check(name, "tensors unequal", len(names), 0, names[0] if names else None)

    def _gap(self, network: Network, samples: list[Sample], expected: list[Floats]) -> float:
        """The mean distance of the network's log-probs from `expected`."""
        pairs = zip(samples, expected, strict=True)
        update = self._pack([replace(sample, logprobs=logprobs) for sample, logprobs in pairs])
        network.score(update.packs, "ours")
        packs = update.packs if self._t.groups.reports else []
        total = sum(float(np.abs(p.columns["ours"] - p.columns["engine"]).sum()) for p in packs)
        return sum(self._world.gather(total)) / update.response_tokens

    def _pack(self, samples: list[Sample]) -> Update:
        """Into several packs a rank, so that accumulation and the pipeline have work."""
        own = samples[self._world.rank :: self._world.size]
        batch = summarise(own, self._world)
        budget = sum(s.tokens for s in batch) // (4 * self._t.job.layout.dp) + 1
        packer = replace(self._t.packer, budget=min(budget, self._t.packer.budget))
        return packer(own, batch, _advantages(samples)).updates[0]

    def _stream(self, shards: Sequence[tuple[Entry, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        size = int(self._t.config.memory.bucket_mib * 2**20)
        for bucket in stream_weights(shards, self._t.job.spec, self._t.groups, size):
            yield from bucket.items()

    def _limit(self, rounding: float) -> float:
        return max(ROUNDING_FACTOR * rounding, self._floor)


def _advantages(samples: Sequence[Sample]) -> np.ndarray:
    return grpo([s.reward for s in samples], [s.key.group for s in samples])


def _norm(of: Expected, minus: Expected | None = None) -> float:
    parts = (g.float() - (minus.gradients[n] if minus else 0) for n, g in of.gradients.items())
    return sum(float(part.double().square().sum()) for part in parts) ** 0.5
