"""One update with teachers through megarl, and the same written out on float64 transformers."""

import statistics
from dataclasses import replace
from functools import cache

import torch

from megarl.config.algorithm import Algorithm, Optimizer
from megarl.config.teacher import Teacher
from megarl.data.summaries import summarise
from megarl.models.folder import weight_files
from megarl.models.spec import read_spec
from tests.support.models import (
    VOCAB,
    named_as_in_files,
    plain_distributions,
    plain_model,
    plain_scores,
)
from tests.support.training import TEMPERATURE, stack


def megarl_distillation(world, actor, older, samples, algorithm, teacher, **options):
    """`older` is the reference and the old policy. Also measures the KL as validation does."""
    with stack(world, actor, **options) as s:
        from megarl.training.actor import Actor
        from megarl.training.estimator import Estimator
        from megarl.training.packer import Packer
        from megarl.training.teachers import Teachers, graded_by, load_teacher

        settings, taught = Algorithm(**algorithm), Teacher(**teacher)
        networks = {}
        for role, path in zip(taught.roles, map(type(actor), taught.paths), strict=True):
            spec = read_spec(path, 256)
            built = replace(spec, vocab=s.spec.vocab)
            networks[role] = s.network(built, weight_files(path, spec), "none", load=False)
            load_teacher(networks[role], spec.vocab)
        teachers = Teachers(taught, networks)
        learner = Actor(s.load(), settings, Optimizer())
        learner.learn_from(teachers)

        held = samples[world.rank :: world.size]
        summaries = summarise(held, world)
        packer = Packer(s.spec, s.groups, settings, 40, teacher=taught)
        (update,) = packer(held, summaries, Estimator(settings).early(summaries)).updates
        frozen = s.load(older)
        frozen.score(update.packs, "old")
        frozen.score(update.packs, "reference")
        if not taught.is_exact:
            for role, network in networks.items():
                network.score(graded_by(role, update.packs), "teacher")

        own = teachers.summed_kl(learner.network, learner.windows(update.packs))
        held_out = sum(world.gather(own * s.groups.reports)) / update.response_tokens
        metrics = learner.compute_gradients(update)
        metrics |= {"norm": learner.gradient_norm(), "held out": held_out}
        gradients = s.whole(learner.gradient_shards())
        return metrics, gradients if world.rank == 0 else None


def plain_distillation(actor, older, samples, algorithm, teacher):
    model, frozen = plain_model(actor, torch.float64), plain_model(older, torch.float64)
    loss_name, limit = teacher.get("loss", "reverse_kl"), teacher.get("max_loss", torch.inf)
    losses, values, exact = [], [], []
    for sample in samples:
        path = teacher.get("by_source", {}).get(sample.data_source) or teacher["path"]
        grader = _plain_teacher(path)
        p, q = (plain_distributions(each, sample, TEMPERATURE) for each in (model, grader))
        logprobs = plain_scores(model, sample, TEMPERATURE)[0]
        d = logprobs - plain_scores(grader, sample, TEMPERATURE)[0]
        by_name = {
            "reverse_kl": (p.exp() * (p - q)).sum(-1),
            "forward_kl": (q.exp() * (q - p)).sum(-1),
            "k1": d,
            "k2": d**2 / 2,
            "k3": _k3(d),
            "abs": d.abs(),
        }
        values.append(by_name[loss_name])
        exact.append(by_name["forward_kl" if loss_name == "forward_kl" else "reverse_kl"])

        to_older = logprobs - plain_scores(frozen, sample, TEMPERATURE)[0].detach()
        loss = values[-1].clamp(-limit, limit)
        if teacher.get("placement") == "advantage":
            loss = _ppo(to_older.exp(), -loss.detach())
        loss = teacher.get("coef", 1) * loss
        loss = loss + algorithm.get("kl", {}).get("coef", 0) * _k3(to_older)
        if algorithm.get("name") != "distill":
            peers = [s.reward for s in samples if s.key.group == sample.key.group]
            advantage = (sample.reward - statistics.mean(peers)) / (statistics.stdev(peers) + 1e-6)
            loss = loss + _ppo(to_older.exp(), advantage)
        losses.append(loss)
    loss = torch.cat(losses).mean()
    loss.backward()
    gradients = named_as_in_files(model, {name: p.grad for name, p in model.named_parameters()})
    metrics = {
        "actor/loss": loss,
        "teacher/kl_per_token": torch.cat(values).mean(),
        "held out": torch.cat(exact).mean(),
        "norm": torch.cat([g.flatten() for g in gradients.values()]).norm(),
    }
    return {tag: value.item() for tag, value in metrics.items()}, gradients


@cache
def _plain_teacher(path):
    """With the actor's vocabulary: cut to it, or filled up with mean rows."""
    model = plain_model(path, torch.float64).requires_grad_(False)
    known = model.config.vocab_size
    model.resize_token_embeddings(VOCAB, mean_resizing=False)
    for table in (model.get_input_embeddings().weight, model.get_output_embeddings().weight):
        table.data[known:] = table.data[:known].mean(0)
    return model.requires_grad_(False)


def _k3(d):
    return ((-d).exp() + d - 1).clamp(max=10)


def _ppo(ratio, advantage):
    return torch.maximum(-advantage * ratio, -advantage * ratio.clamp(0.8, 1.2))
