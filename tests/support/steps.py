"""A whole step's gradients, from rewards on: through megarl, and written out in plain torch."""

import statistics

import torch
from safetensors.torch import load_file, save_file

from megarl.config.algorithm import Algorithm, Critic, Optimizer
from megarl.data.summaries import summarise
from megarl.models.folder import weight_files
from megarl.models.stored import tensors_in
from tests.support.models import plain_model, plain_scores, trained_places
from tests.support.training import TEMPERATURE, stack

VALUE_CLIP, KL_COEF = 0.02, 0.5
PPO = {
    "name": "ppo",
    "gamma": 0.9,
    "lam": 0.8,
    "dual_clip": 1.1,
    "kl": {"coef": KL_COEF, "placement": "reward", "estimator": "k1"},
    "importance": {"level": "token", "cap": 1.1},
}
GSPO = {
    "name": "gspo",
    "clip_low": 0.03,
    "clip_high": 0.03,
    "importance": {"level": "sequence", "cap": 1.2},
}
GMPO = {
    "name": "gmpo",
    "clip_low": 0.03,
    "clip_high": 0.05,
    "importance": {"level": "sequence", "cap": 1.2, "normalize": True},
    "rejection": {"seq_max_k2": 0.015},
}
BYPASS = {
    "loss": "reinforce",
    "old_logprobs": "engine",
    "importance": {"level": "token", "floor": 0.9, "cap": 1.1, "normalize": True},
    "rejection": {"token_k1": [0.85, 1.2]},
}


def write_value_head(path, hidden):
    random = torch.Generator().manual_seed(5)
    weight = torch.randn(1, hidden, generator=random) * hidden**-0.5
    save_file({"score.weight": weight, "score.bias": torch.tensor([0.25])}, path)
    return path


def with_engine_logprobs(samples, folder):
    """Near the model's own, as an engine's are."""
    model, random = plain_model(folder), torch.Generator().manual_seed(2)
    for s in samples:
        logprobs = plain_scores(model, s, TEMPERATURE)[0].detach().float()
        noisy = logprobs + 0.1 * torch.randn(len(logprobs), generator=random)
        lines = [s, *s.later_lines]
        for line, part in zip(lines, noisy.split([len(x.logprobs) for x in lines]), strict=True):
            line.logprobs = part.numpy()
    return samples


def _engine_logprobs(sample):
    return torch.cat([torch.from_numpy(line.logprobs) for line in (sample, *sample.later_lines)])


def megarl_step(world, actor, older, head, samples, algorithm, budget=40, recompute="none", **axes):
    """`older` gives the old log-probs and values, and `actor` is the reference too.

    The critic takes the first three prompts in an update of their own, whose gradient is returned.
    """
    with stack(world, actor, **axes) as s:
        from megarl.reshard.stream import stream_weights
        from megarl.training import critic
        from megarl.training.actor import Actor
        from megarl.training.estimator import Estimator
        from megarl.training.packer import Packer

        def value_model(folder):
            files = weight_files(folder, s.spec) | tensors_in(head)
            return s.network(s.spec.as_critic(), files, recompute)

        def gradients(learner, update):
            metrics = learner.compute_gradients(update) | {"norm": learner.gradient_norm()}
            buckets = stream_weights(
                learner.gradient_shards(), learner.network.spec, s.groups, 10**5
            )
            return metrics, {k: t.to("cpu", copy=True) for b in buckets for k, t in b.items()}

        settings, held = Algorithm(**algorithm), samples[world.rank :: world.size]
        summaries, estimator = summarise(held, world), Estimator(settings)
        packer = Packer(s.spec, s.groups, settings, budget, critic_prompts=3)
        batch = packer(held, summaries, estimator.early(summaries))
        (update,) = batch.updates
        learner = Actor(s.load(recompute=recompute), settings, Optimizer())
        learner.network.score(update.packs, "reference")
        s.load(older).score(update.packs, "old")
        if settings.has_critic:
            value_model(older).score(update.packs, "values")
        metrics = estimator(batch, KL_COEF).metrics
        results = [gradients(learner, update)]
        results[0][0].update(metrics)
        if settings.has_critic:
            learner = critic.Critic(value_model(actor), Critic(value_clip=VALUE_CLIP))
            results.append(gradients(learner, batch.critic_updates[0]))
        return results if world.rank == 0 else None


def plain_step(actor, older, head, samples, algorithm):
    plain = {"ppo": _plain_ppo, "gspo": _plain_gspo, "gmpo": _plain_gmpo, None: _plain_bypass}
    return plain[algorithm.get("name")](actor, older, head, samples)


def _grpo(sample, samples):
    peers = [x.reward for x in samples if x.key.group == sample.key.group]
    mean, std = (statistics.mean(peers), statistics.stdev(peers)) if peers[1:] else (0, 1)
    return (sample.reward - mean) / (std + 1e-6)


def _plain_ppo(actor, older, head, samples):
    model, frozen = plain_model(actor, torch.float64), plain_model(older, torch.float64)
    value_model, old_values = _ValueModel(actor, head), _ValueModel(older, head)
    now = [plain_scores(model, s, TEMPERATURE)[0] for s in samples]
    old = [plain_scores(frozen, s, TEMPERATURE)[0].detach() for s in samples]
    before, raw = [old_values(s).detach() for s in samples], []
    for s, new, then, values in zip(samples, now, old, before, strict=True):
        rewards = -KL_COEF * (then - new.detach())
        rewards[-1] += s.reward
        advantages, following, next_value = torch.zeros_like(rewards), 0, 0
        for t in reversed(range(len(rewards))):
            following = rewards[t] + 0.9 * next_value - values[t] + 0.9 * 0.8 * following
            advantages[t], next_value = following, values[t]
        raw.append(advantages)
    flat, ratio = torch.cat(raw), (torch.cat(now) - torch.cat(old)).exp()
    a = (flat - flat.mean()) / (flat.var() + 1e-8).sqrt()
    losses = torch.maximum(-a * ratio, -a * ratio.clamp(0.8, 1.2))
    lower = (a < 0) & (losses > -a * 1.1)
    engine = torch.cat([_engine_logprobs(s) for s in samples])
    weights = (torch.cat(old) - engine).exp().clamp(max=1.1)
    loss = (torch.where(lower, -a * 1.1, losses) * weights).mean()
    returns = flat + torch.cat(before)
    metrics = {
        "actor/loss": loss,
        "actor/pg_clipfrac_lower": lower.double().mean(),
        "rollout_corr/rollout_is_mean": weights.mean(),
        "critic/returns/mean": returns.mean(),
        "critic/values/max": torch.cat(before).max(),
        "critic/vf_explained_var": 1 - flat.var() / (returns.var() + 1e-5),
    }
    assert 0 < lower.sum() < len(lower) and 0 < (weights == 1.1).sum() < len(weights)

    values = torch.cat([value_model(s) for s in samples if s.key.group < 3])
    start, target = torch.cat(before)[: len(values)], returns[: len(values)]
    free = (values - target) ** 2
    bound = (start + (values - start).clamp(-VALUE_CLIP, VALUE_CLIP) - target) ** 2
    value_loss, clipped = torch.maximum(free, bound).mean() / 2, bound > free + 1e-12
    assert 0 < clipped.sum() < len(clipped)
    critic = {"critic/vf_loss": value_loss, "critic/vf_clipfrac": clipped.double().mean()}
    return [_backward(model, loss, metrics), _backward(value_model, value_loss, critic)]


def _plain_gspo(actor, older, head, samples):
    """As its paper has it: one ratio for a response, with no stopped gradient."""
    model, frozen = plain_model(actor, torch.float64), plain_model(older, torch.float64)
    losses, clips = [], []
    for s in samples:
        a = _grpo(s, samples)
        old = plain_scores(frozen, s, TEMPERATURE)[0].detach()
        ratio = (plain_scores(model, s, TEMPERATURE)[0] - old).mean().exp()
        weight = (old - _engine_logprobs(s)).sum().exp().clamp(max=1.2)
        losses.append(-weight * torch.minimum(a * ratio, a * ratio.clamp(0.97, 1.03)))
        clips.append(bool(a * ratio > a * ratio.clamp(0.97, 1.03)))
    assert any(clips) and not all(clips)
    loss = torch.stack(losses).mean()
    return [_backward(model, loss, {"actor/loss": loss})]


def _plain_gmpo(actor, older, head, samples):
    """As its paper has it, with weights that have a mean of 1, and without rejected responses."""
    model, frozen, losses, weights, kept = plain_model(actor), plain_model(older), [], [], []
    for s in samples:
        a = _grpo(s, samples)
        sign = 1 if a > 0 else -1
        old = plain_scores(frozen, s, TEMPERATURE)[0].detach()
        log_ratio = plain_scores(model, s, TEMPERATURE)[0] - old
        clipped = sign * torch.minimum(sign * log_ratio, sign * log_ratio.clamp(-0.03, 0.05))
        losses.append(-a * clipped.mean().exp())
        gap = old - _engine_logprobs(s)
        weights.append(gap.sum().exp().clamp(max=1.2))
        kept.append((gap**2 / 2).max() <= 0.015)
    assert any(kept) and not all(kept)
    weights = torch.stack(weights)
    loss = (torch.stack(losses) * weights / weights.mean() * torch.stack(kept)).mean()
    return [_backward(model, loss, {"actor/loss": loss})]


def _plain_bypass(actor, older, head, samples):
    """REINFORCE, weighed by the present policy over the engine's."""
    model = plain_model(actor)
    now = torch.cat([plain_scores(model, s, TEMPERATURE)[0] for s in samples])
    engine = [_engine_logprobs(s) for s in samples]
    a = torch.cat(
        [torch.full_like(x, _grpo(s, samples)) for s, x in zip(samples, engine, strict=True)]
    )
    ratio = (now.detach() - torch.cat(engine)).exp()
    weights = ratio.clamp(max=1.1) * (ratio >= 0.9)
    kept = (1 / ratio >= 0.85) & (1 / ratio <= 1.2)
    assert (weights * ~kept).any() and (weights * kept).any()
    loss = (-a * now * weights / weights.mean() * kept).mean()
    rejected = 1 - kept.double().mean()
    metrics = {"actor/loss": loss, "rollout_corr/rollout_rs_masked_fraction": rejected}
    return [_backward(model, loss, metrics)]


def _backward(model, loss, metrics):
    loss.backward()
    gradients = {name: p.grad for name, p in model.named_parameters()}
    norm = torch.cat([g.flatten() for g in gradients.values()]).double().norm()
    return {tag: x.item() for tag, x in (metrics | {"norm": norm}).items()}, gradients


class _ValueModel(torch.nn.Module):
    def __init__(self, folder, head):
        super().__init__()
        self.model = plain_model(folder, torch.float64).model
        self.score = torch.nn.Linear(self.model.config.hidden_size, 1, dtype=torch.float64)
        self.load_state_dict(load_file(head), strict=False)

    def forward(self, sample):
        return torch.cat([self._of_line(line) for line in (sample, *sample.later_lines)])

    def _of_line(self, sample):
        """A token's value is read at the position before it."""
        ids = torch.tensor([[*sample.prompt_ids, *sample.response_ids]]).long()
        values = self.score(self.model(ids).last_hidden_state)[0, :, 0]
        return values[len(sample.prompt_ids) - 1 : -1][trained_places(sample)].double()
