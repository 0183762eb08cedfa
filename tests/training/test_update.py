"""An update equals plain transformers', whatever the ranks and the packing."""

import weakref

import pytest
import torch

from megarl.config.algorithm import KL, Algorithm, Optimizer
from megarl.errors import RunError
from tests.support.models import make_samples, plain_model, plain_scores, write_model
from tests.support.processes import on_ranks
from tests.support.training import (
    TEMPERATURE,
    assert_same_update,
    megarl_update,
    nudged,
    plain_update,
    stack,
)

RAGGED = make_samples([(5, [1, 17, 8]), (1, [30, 2]), (12, [3, 3, 9, 21]), (7, [6])])
FULL = {"entropy_coef": 0.05, "kl": {"coef": 0.3}}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    actor = write_model(folder / "actor", model_type="qwen2", tie_word_embeddings=True)
    return {"actor": actor, "older": nudged(actor, folder / "older", 0.05)}


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        (FULL, {"budget": 1}),
        (FULL, {"budget": 37}),
        (FULL, {"budget": 10_000}),
        (FULL, {"recompute": "full"}),
        (FULL, {"recompute": "selective"}),
        ({"kl": {"coef": 3.0, "estimator": "exact"}, "entropy_coef": 0.05}, {}),
        ({"loss_aggregation": "seq_mean_token_mean", "kl": {"coef": 1.0, "estimator": "k1"}}, {}),
        ({"loss_aggregation": "seq_mean_token_sum", "kl": {"coef": 1.0, "estimator": "k2"}}, {}),
    ],
)
def test_one_rank(world, models, algorithm, options):
    expected = plain_update(**models, samples=RAGGED, algorithm=algorithm)
    assert 0.02 < expected[0]["actor/pg_clipfrac"] < 0.5  # both sides of the clip are in play
    ours = megarl_update(world, **models, samples=RAGGED, algorithm=algorithm, **options)
    assert_same_update(ours, expected)


@pytest.mark.parametrize("ranks", [2, 3])
def test_data_parallel(models, tmp_path, ranks):
    batches = {
        "ragged": (RAGGED, 37),
        "one pack": (RAGGED, 10_000),
        "idle ranks": (make_samples([(4, [9])]), 37),
        "unequal pack counts": (make_samples([(3, [200]), (3, [12] * 6)]), 16),
    }
    cases = {
        name: (megarl_update, {**models, "samples": samples, "algorithm": FULL, "budget": budget})
        for name, (samples, budget) in batches.items()
    }
    for name, results in on_ranks(ranks, cases, tmp_path).items():
        assert_same_update(
            results[0], plain_update(**models, samples=batches[name][0], algorithm=FULL)
        )
        assert all(metrics == results[0][0] for metrics, _ in results)


def test_several_updates_equal_torch_adamw(world, models):
    """Whole groups by position, old log-probs from before the first update, decay and clipping."""
    algorithm = Algorithm(prompts_per_update=3)
    optimizer = Optimizer(weight_decay=0.5, grad_clip=0.1, eps=1e-4)
    with stack(world, models["actor"]) as s:
        from megarl.training.actor import Actor

        actor, updates = Actor(s.load(), algorithm, optimizer), s.pack(RAGGED, algorithm)
        actor.network.score(updates[1].packs, "old")
        for update in updates:
            actor.update(update, lr=3e-3)
        ours = s.whole(actor.network.parameters)

    model, now = plain_model(models["actor"]), models["actor"]
    adam = torch.optim.AdamW(model.parameters(), lr=3e-3, weight_decay=0.5, eps=1e-4)
    for part in (RAGGED[:9], RAGGED[9:]):
        gradients = plain_update(now, models["actor"], part, {})[1]
        for name, p in model.named_parameters():
            p.grad = gradients[name]
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        adam.step()
        model.save_pretrained(now := models["actor"].parent / f"after{len(part)}")
    for name, p in model.named_parameters():
        torch.testing.assert_close(ours[name], p, atol=2e-6, rtol=0)


def test_kl_pulls_a_perturbed_actor_toward_the_reference(world, models):
    samples = make_samples([(5, [20] * 4), (9, [25] * 4)])
    for sample in samples:
        sample.reward = 0.35
    algorithm = Algorithm(kl=KL(coef=1.0))
    with stack(world, models["actor"]) as s:
        from megarl.training.actor import Actor

        actor = Actor(s.load(models["older"]), algorithm, Optimizer(weight_decay=0.0))
        (update,) = s.pack(samples, algorithm)
        s.load().score(update.packs, "reference")
        history = [actor.update(update, lr=1e-4) for _ in range(10)]
        model = plain_model(models["actor"])
        model.load_state_dict(s.whole(actor.network.parameters), strict=False)

    def distance(other):
        start = plain_model(models["actor"])
        pairs = [[plain_scores(m, x, TEMPERATURE)[0] for m in (other, start)] for x in samples]
        return sum((a - b).square().sum().item() for a, b in pairs)

    kl = [metrics["actor/kl_loss"] for metrics in history]
    assert all(metrics["actor/pg_loss"] == 0 for metrics in history)
    assert kl == sorted(kl, reverse=True)
    assert distance(model) < 0.5 * distance(plain_model(models["older"]))


def test_a_non_finite_gradient_stops_before_it_reaches_the_weights(world, models):
    with stack(world, models["actor"]) as s:
        from megarl.training.actor import Actor
        from megarl.training.learner import Guards

        changes = []
        guards = Guards(before_step=lambda: changes.append("step"), max_skipped=1)
        actor = Actor(s.load(), Algorithm(), Optimizer(), guards=guards)
        (update,) = s.pack(RAGGED)
        update.packs[0].columns["advantage"][0] = float("nan")
        with pytest.raises(RunError, match="gradient norm is nan"):
            actor.update(update, lr=1e-3)
        assert all(p.isfinite().all() for _, p in actor.network.parameters)
        assert not changes  # so the last step can still be saved


@pytest.mark.parametrize("mode", ["token_mean", "seq_mean_token_mean"])
def test_samples_without_a_gradient_are_skipped_and_still_counted(world, models, mode):
    samples = make_samples([(5, [4, 17, 8]), (3, [30, 2]), (4, [9, 5, 7]), (7, [6])])
    for sample, reward in zip(samples, [0.35, 0.35, 0.35, 1, 0, 0, 1, 2, 0.5], strict=True):
        sample.reward = reward  # equal; unequal; one at its group's mean; a group of one
        entropy = plain_scores(plain_model(models["actor"]), sample, TEMPERATURE)[1]
        sample.logprobs = -entropy.detach().float().numpy()  # at their expected values
    arguments = models | {"samples": samples, "algorithm": {"loss_aggregation": mode}}
    assert_same_update(megarl_update(world, **arguments), plain_update(**arguments))

    with stack(world, models["actor"]) as s:
        (update,) = s.pack(samples)
        assert sum(len(pack.rows) for pack in update.packs) == update.computed_tokens == 54
        for term in (Algorithm(entropy_coef=0.1), Algorithm(kl=KL(coef=0.1))):
            assert s.pack(samples, term)[0].computed_tokens == 88


def test_an_update_without_any_advantage_still_steps_and_measures_the_gap(world, models):
    samples = make_samples([(5, [3] * 20)])
    for sample in samples:
        sample.reward = 0.0
    with stack(world, models["actor"]) as s:
        from megarl.training.actor import Actor

        actor, (update,) = (
            Actor(s.load(), Algorithm(), Optimizer(weight_decay=0.5)),
            s.pack(samples),
        )
        before = s.whole(actor.network.parameters)
        metrics = actor.update(update, lr=1.0)
        after = s.whole(actor.network.parameters)
    assert 0 < update.computed_tokens < update.response_tokens
    assert metrics["actor/grad_norm"] == 0 < metrics["training/rollout_logprob_gap"]
    torch.testing.assert_close(after, {name: p / 2 for name, p in before.items()})


def test_only_a_shared_prompts_first_copy_is_computed_and_counted(world, models):
    with stack(world, models["actor"]) as s:
        (update,) = s.pack(make_samples([(11, [2, 3, 4])]))
    assert [len(pack.tokens) for pack in update.packs] == [10 + 9]
    attention = 2 * 4 * 12 * (12**2 + 13**2 + 14**2 - 2 * 10**2)
    assert (
        update.flops
        == 2 * (2 * 48 * (48 + 2 * 24 + 48 + 3 * 72) * 19 + attention) + 2 * 48 * 101 * 9
    )


def test_the_references_hidden_states_never_pile_up(world, models):
    algorithm, alive, made = Algorithm(kl=KL(coef=0.1, estimator="exact")), [], []
    with stack(world, models["actor"]) as s:
        from megarl.training.actor import Actor

        reference, (update,) = s.load(), s.pack(RAGGED, algorithm, budget=1)
        factors = reference.factors

        def watched(packs):
            results = factors(packs)
            made.extend(weakref.ref(result.hidden) for result in results)
            alive.append(sum(hidden() is not None for hidden in made))
            return results

        reference.factors = watched
        actor = Actor(s.load(), algorithm, Optimizer())
        actor.reference = reference
        actor.compute_gradients(update)
    assert alive == [1] * len(RAGGED)


def test_a_second_epoch_reuses_the_first_ones_logprobs_and_a_reset_forgets_the_moments(
    world, models
):
    algorithm = Algorithm(epochs=2)
    with stack(world, models["actor"]) as s:
        from megarl.training.actor import Actor

        actor = Actor(s.load(), algorithm, Optimizer(weight_decay=0.0, grad_clip=0.0, eps=1e-12))
        (update,) = s.pack(RAGGED, algorithm)
        actor.update(update, lr=3e-3)
        model, before = plain_model(models["actor"]), s.whole(actor.network.parameters)
        actor.reset_optimizer()
        metrics = actor.update(update, lr=1e-3)
        after = s.whole(actor.network.parameters)
    model.load_state_dict(before, strict=False)
    model.save_pretrained(moved := models["actor"].parent / "moved")
    expected, gradients = plain_update(moved, models["actor"], RAGGED, {})
    assert metrics["actor/pg_clipfrac"] == pytest.approx(expected["actor/pg_clipfrac"]) != 0
    assert metrics["actor/grad_norm"] == pytest.approx(expected["norm"], rel=1e-4)
    name = "model.norm.weight"  # Adam's first step is the gradient's sign
    torch.testing.assert_close(after[name], before[name] - 1e-3 * gradients[name].sign())
