"""One update through megarl, and the same update in plain transformers."""

import math
import statistics
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import torch
import torch.distributed as dist

from megarl.algorithms.advantages import grpo
from megarl.cluster.layout import Layout
from megarl.config.algorithm import Algorithm, Optimizer
from megarl.config.schema import Model
from megarl.data.summaries import summarise
from megarl.models.backend import choose_backend
from megarl.models.folder import weight_files
from megarl.models.spec import read_spec
from megarl.models.splits import check_layout
from tests.support.experts import plain_balance_loss, plain_z_loss
from tests.support.models import (
    named_as_in_files,
    plain_distributions,
    plain_model,
    plain_scores,
    trained_places,
)

TEMPERATURE = 0.7


@contextmanager
def stack(world, folder, dtype="float32", backend="torch", temperature=TEMPERATURE, **axes):
    """Megatron on this world, with a way to load any folder of the same shape."""
    chosen = choose_backend(Model(path="", dtype=dtype, backend=backend), world.device)
    from megarl.cluster.groups import form_groups
    from megarl.reshard.stream import stream_weights
    from megarl.training.network import Network
    from megarl.training.packer import Packer

    spec, layout = read_spec(folder, 1), Layout(world.size, **axes)
    check_layout(layout, spec)
    before = set(dist.distributed_c10d._world.pg_map)
    with form_groups(world, layout) as groups:

        def network(spec, files, recompute, load=True):
            return Network(spec, files, chosen, groups, temperature, recompute, load)

        def load(source=folder, recompute="none"):
            return network(spec, weight_files(source, spec), recompute)

        def pack(samples, algorithm=None, budget=4096):
            held = samples[world.rank :: world.size]
            batch = summarise(held, world)
            advantages = grpo([s.reward for s in batch], [s.key.group for s in batch])
            return Packer(spec, groups, algorithm or Algorithm(), budget)(
                held, batch, advantages
            ).updates

        def whole(shards, table=None):
            buckets = stream_weights(shards, spec, groups, 20_000, table=table)
            return {name: t.to("cpu", copy=True) for b in buckets for name, t in b.items()}

        yield SimpleNamespace(
            spec=spec,
            groups=groups,
            backend=chosen,
            network=network,
            load=load,
            pack=pack,
            whole=whole,
        )
    # Megatron leaves its groups open, and their threads would slow every later case.
    for group in [group for group in dist.distributed_c10d._world.pg_map if group not in before]:
        dist.destroy_process_group(group)


def megarl_update(world, actor, older, samples, algorithm, budget=40, recompute="none", **axes):
    """`older` is a second model, which serves as both the reference and the old policy."""
    with stack(world, actor, **axes) as s:
        from megarl.training.actor import Actor

        settings = Algorithm(**algorithm)
        frozen = s.load(older)
        learner = Actor(s.load(recompute=recompute), settings, Optimizer())
        learner.reference = frozen if settings.kl.estimator == "exact" else None
        (update,) = s.pack(samples, settings, budget)
        frozen.score(update.packs, "old")
        frozen.score(update.packs, "reference")
        metrics = learner.compute_gradients(update)
        norm = learner.gradient_norm()
        gradients = s.whole(learner.gradient_shards())
        return metrics | {"norm": norm}, gradients if world.rank == 0 else None


def largest_logprob_error(world, folder, samples, **axes):
    """Among the tokens that this rank scores, against float64 transformers."""
    model = plain_model(folder, torch.float64)
    with torch.no_grad():
        exact = [plain_scores(model, sample, TEMPERATURE)[0].float().numpy() for sample in samples]
    samples = [replace(s, logprobs=logprobs) for s, logprobs in zip(samples, exact, strict=True)]
    with stack(world, folder, **axes) as s:
        (update,) = s.pack(samples)
        s.load().score(update.packs, "ours")
        packs = update.packs if s.groups.reports else []
    errors = [abs(pack.columns["ours"] - pack.columns["engine"]) for pack in packs]
    largest = float(np.concatenate([[0], *errors]).max())
    assert math.isfinite(largest)
    return largest


def plain_update(actor, older, samples, algorithm, dtype=torch.float32, adapted=None):
    """GRPO written out from its definition, one sample at a time. `adapted` is a peft model."""
    model, frozen = adapted or plain_model(actor, dtype), plain_model(older, dtype)
    mode, kl = algorithm.get("loss_aggregation", "token_mean"), algorithm.get("kl", {})
    losses, entropies, clipped = [], [], []
    for sample in samples:
        peers = [s.reward for s in samples if s.key.group == sample.key.group]
        mean, std = (statistics.mean(peers), statistics.stdev(peers)) if peers[1:] else (0, 1)
        advantage = (sample.reward - mean) / (std + 1e-6)
        logprobs, entropy = plain_scores(model, sample, TEMPERATURE)
        d = logprobs - plain_scores(frozen, sample, TEMPERATURE)[0].detach()
        free, bound = -advantage * d.exp(), -advantage * d.exp().clamp(0.8, 1.2)
        estimate = {"k1": d, "k2": d**2 / 2, "k3": ((-d).exp() + d - 1).clamp(-10, 10)}
        if kl.get("estimator") == "exact":
            new, old = (plain_distributions(m, sample, TEMPERATURE) for m in (model, frozen))
            estimate["exact"] = (new.exp() * (new - old.detach())).sum(-1)
        loss = torch.maximum(free, bound) - algorithm.get("entropy_coef", 0) * entropy
        losses.append(loss + kl.get("coef", 0) * estimate[kl.get("estimator", "k3")])
        entropies.append(entropy.detach())
        clipped.append(bound > free)
    loss = {
        "token_mean": torch.cat(losses).mean(),
        "seq_mean_token_mean": torch.stack([x.mean() for x in losses]).mean(),
        "seq_mean_token_sum": torch.stack([x.sum() for x in losses]).mean(),
    }[mode]
    balance = {}
    if algorithm.get("balance_coef"):
        balance["experts/balance_loss"] = plain_balance_loss(model, samples)
        loss = loss + algorithm["balance_coef"] * balance["experts/balance_loss"]
    if algorithm.get("router_z_coef"):
        balance["experts/z_loss"] = plain_z_loss(model, samples)
        loss = loss + algorithm["router_z_coef"] * balance["experts/z_loss"]
    loss.backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
    if adapted:
        gradients = {name.replace(".default", ""): each for name, each in gradients.items()}
    else:
        gradients = named_as_in_files(model, gradients)
    metrics = {
        "actor/loss": loss.item(),
        "actor/entropy": torch.cat(entropies).mean().item(),
        "actor/pg_clipfrac": torch.cat(clipped).double().mean().item(),
        "norm": torch.cat([g.flatten() for g in gradients.values()]).double().norm().item(),
    }
    return metrics | {tag: value.item() for tag, value in balance.items()}, gradients


def plain_supervised_update(actor, samples):
    """transformers' own loss with -100 for each untrained label, over one padded batch."""
    model = plain_model(actor).double()
    width = max(len(s.prompt_ids) + len(s.response_ids) for s in samples)
    ids = torch.zeros(len(samples), width, dtype=torch.long)
    labels = torch.full_like(ids, -100)
    for row, sample in enumerate(samples):
        tokens = [*sample.prompt_ids, *sample.response_ids]
        ids[row, : len(tokens)] = torch.tensor(tokens)
        for place in trained_places(sample):
            labels[row, len(sample.prompt_ids) + place] = int(sample.response_ids[place])
    loss = model(ids, labels=labels).loss
    loss.backward()
    gradients = {name: p.grad for name, p in model.named_parameters()}
    norm = torch.cat([g.flatten() for g in gradients.values()]).norm().item()
    return {"train/loss": loss.item(), "actor/loss": loss.item(), "norm": norm}, gradients


def megarl_supervised_update(world, actor, samples, **axes):
    with stack(world, actor, temperature=1.0, **axes) as s:
        from megarl.training.actor import Actor
        from megarl.training.packer import Packer

        settings = Algorithm(name="sft")
        learner = Actor(s.load(), settings, Optimizer())
        held = samples[world.rank :: world.size]
        batch = Packer(s.spec, s.groups, settings, 40)(held, summarise(held, world), None)
        metrics = learner.compute_gradients(batch.updates[0]) | {"norm": learner.gradient_norm()}
        gradients = s.whole(learner.gradient_shards())
        return metrics, gradients if world.rank == 0 else None


def assert_same_update(ours, plain, tolerance=1e-4):
    (metrics, gradients), (expected, expected_gradients) = ours, plain
    for tag, value in expected.items():
        assert abs(metrics[tag] - value) <= tolerance * max(abs(value), 0.1), tag
    assert gradients.keys() == expected_gradients.keys()
    for name, gradient in expected_gradients.items():
        assert (gradients[name] - gradient).norm() <= tolerance * gradient.norm(), name


def nudged(source, target, size=0.02):
    """A copy of a model with noise on every tensor."""
    model, random = plain_model(source), torch.Generator().manual_seed(1)
    with torch.no_grad():
        for p in model.parameters():
            p.add_(torch.randn(p.shape, generator=random) * size * p.std())
    model.save_pretrained(target)
    return target
