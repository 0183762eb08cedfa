"""Routing replay and the balancing loss in plain transformers, by hooks on its routers."""

from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from megarl.data.sample import ROUTES


def routers_of(model):
    return [module for module in model.modules() if type(module).__name__.endswith("Router")]


def scores_of(router, logits):
    is_sigmoid = hasattr(router, "e_score_correction_bias")
    return logits.double().sigmoid() if is_sigmoid else logits.double().softmax(-1)


@contextmanager
def following(model, sample):
    """In here the model follows the sample's routes, if it has any.

    Yields a list that gets each layer's scores, own experts and used experts.
    """
    routes = sample.inputs.get(ROUTES)
    seen = []

    def replay(layer, router, _inputs, output):
        order = 1 if output[0].is_floating_point() else -1  # Granite's is reversed in 5.17
        logits, weights, own = output[::order]
        scores = scores_of(router, logits)
        experts = own.clone()
        if routes is not None:
            experts[: len(routes)] = torch.tensor(routes[:, layer].astype(int))
            picked = scores.gather(1, experts)
            if getattr(router, "norm_topk_prob", True):
                picked = picked / picked.sum(1, keepdim=True)
            weights = (picked * getattr(router, "routed_scaling_factor", 1)).to(weights.dtype)
        seen.append((scores, own, experts))
        return (logits, weights, experts)[::order]

    routers = enumerate(routers_of(model))
    hooks = [router.register_forward_hook(partial(replay, layer)) for layer, router in routers]
    yield seen
    for hook in hooks:
        hook.remove()


def plain_routing(model, sample):
    """Scores, own experts and used experts, each as [tokens - 1, expert layers, ...]."""
    ids = torch.tensor(np.concatenate([sample.prompt_ids, sample.response_ids[:-1]])).long()
    with following(model, sample) as seen:
        model(ids[None])
    return [torch.stack(layers, 1) for layers in zip(*seen, strict=True)]


def trained_routing(model, samples):
    """`plain_routing` for the tokens that predict a trained one, over all samples."""
    found = []
    for sample in samples:
        rows = len(sample.prompt_ids) - 1 + np.flatnonzero(sample.mask)
        found.append([values[rows] for values in plain_routing(model, sample)])
    return [torch.cat(values) for values in zip(*found, strict=True)]


def plain_balance_loss(model, samples):
    """The Switch Transformer's, over all trained tokens, as a mean over layers."""
    scores, _, experts = trained_routing(model, samples)
    count = scores.shape[2]
    shares = torch.nn.functional.one_hot(experts, count).double().mean((0, 2))
    probabilities = (scores / scores.sum(2, keepdim=True)).mean(0)
    return count * (shares * probabilities).sum(1).mean()


def plain_z_loss(model, samples):
    """Each router's squared log-sum-exp, as a mean over trained tokens and a sum over layers."""
    squares = []
    for sample in samples:
        outputs = []
        hooks = [
            router.register_forward_hook(lambda _, __, output, seen=outputs: seen.append(output))
            for router in routers_of(model)
        ]
        plain_routing(model, sample)
        for hook in hooks:
            hook.remove()
        logits = torch.stack([x[0 if x[0].is_floating_point() else -1] for x in outputs], 1)
        rows = len(sample.prompt_ids) - 1 + np.flatnonzero(sample.mask)
        squares.append(logits[rows].double().exp().sum(2).log() ** 2)
    return torch.cat(squares).mean(0).sum()


def with_random_routes(samples, spec, among=None, seed=0):
    """Copies with routes among the first `among` experts. A group's prompts have the same."""
    random = np.random.default_rng(seed)

    def draw(tokens):
        shape = (tokens, len(spec.expert_layers), among or spec.router.experts)
        return random.random(shape).argsort(2)[..., : spec.router.top_k].astype(np.uint8)

    prompts = {sample.key.group: draw(len(sample.prompt_ids) - 1) for sample in samples}
    routed = []
    for sample in samples:
        routes = np.concatenate([prompts[sample.key.group], draw(len(sample.response_ids))])
        routed.append(replace(sample, inputs={ROUTES: routes}))
    return routed
