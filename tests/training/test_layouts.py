"""Every layout gives plain transformers' loss and gradients, and so one rank's."""

from copy import deepcopy
from unittest.mock import patch

import pytest
import torch

from megarl.config.algorithm import Algorithm, Optimizer
from megarl.config.memory import Memory
from megarl.kernels.head import Head
from megarl.models.ownership import Place, held
from tests.support import steps
from tests.support.models import (
    make_samples,
    plain_model,
    with_inserted_tokens,
    with_later_lines,
    write_model,
)
from tests.support.processes import on_ranks
from tests.support.training import (
    assert_same_update,
    megarl_supervised_update,
    megarl_update,
    nudged,
    plain_supervised_update,
    plain_update,
    stack,
)

MODELS = {  # five layers divide by no pipeline size, and the vocabulary of 101 by no TP size
    "tied": {"model_type": "qwen2", "tie_word_embeddings": True, "num_hidden_layers": 5},
    "untied": {"model_type": "qwen3", "head_dim": 8, "num_hidden_layers": 5},
    "windows": {"model_type": "qwen2", "num_hidden_layers": 5, "use_sliding_window": True}
    | {"sliding_window": 4, "max_window_layers": 2},
    "biased": {"attention_bias": True},
    "9 and 3 heads": {"num_attention_heads": 9, "num_key_value_heads": 3, "hidden_size": 72},
    "12 and 2 heads": {"num_attention_heads": 12},
}
BATCHES = {
    "ragged": make_samples([(5, [1, 17, 8]), (1, [30, 2]), (12, [3, 3, 9, 21]), (7, [6])]),
    "one token": make_samples([(2, [1])]),  # fewer tokens than ranks, and ranks with no sample
    "many packs": make_samples([(19, [2, 3])] * 21),  # the exact KL takes them in two windows
    "one shard": make_samples([(12, [1]), (24, [1])]),  # all rows on the last CP rank
}
TURNS = with_inserted_tokens(deepcopy(BATCHES["ragged"]))
EPISODES = with_later_lines(deepcopy(TURNS))
SP = {"sequence_parallel": True}
LAYOUTS = {  # ranks, axes
    "TP2": (2, {"tp": 2}),
    "TP2+SP": (2, {"tp": 2, **SP}),
    "PP2": (2, {"pp": 2}),
    "interleaved PP2": (2, {"pp": 2, "vpp": 2}),
    "CP2": (2, {"cp": 2}),
    "PP3": (3, {"pp": 3}),
    "CP3": (3, {"cp": 3}),
    "TP4": (4, {"tp": 4}),
    "TP4+SP": (4, {"tp": 4, "recompute": "selective", **SP}),
    "TP2 CP2": (4, {"tp": 2, "cp": 2, **SP}),
    "CP4": (4, {"cp": 4}),
    "PP4": (4, {"pp": 4}),
    "interleaved PP2 DP2": (4, {"pp": 2, "vpp": 2}),
    "TP2 PP2 CP2": (8, {"tp": 2, "pp": 2, "cp": 2, **SP}),
    "TP2 CP2 DP2": (8, {"tp": 2, "cp": 2, **SP}),
    "TP2 interleaved PP2 CP2 recompute": (
        8,
        {"tp": 2, "pp": 2, "vpp": 2, "cp": 2, "recompute": "full", **SP},
    ),
}
CASES = [
    *(
        (layout, model, "ragged")
        for layout in LAYOUTS
        if layout != "TP2 CP2"
        for model in ("tied", "untied")
    ),
    ("interleaved PP2", "windows", "ragged"),
    *((layout, "biased", "ragged") for layout in ("TP2", "TP2+SP")),
    *(
        (f"CP{n}", model, "ragged")
        for n in (2, 3, 4)
        for model in ("9 and 3 heads", "12 and 2 heads")
    ),
    *((layout, "untied", "many packs") for layout in ("PP2", "interleaved PP2")),
    *((layout, "tied", "one shard") for layout in ("CP2", "CP4")),
    *((layout, "tied", "one token") for layout in ("CP4", "interleaved PP2 DP2", "TP2 CP2 DP2")),
]
STEPPED = ["TP2+SP", "PP2", "PP4", "TP4+SP", "interleaved PP2 DP2", "TP2 CP2 DP2"]
OFFLOADED = {
    "interleaved PP2 DP2": Memory(offload=["gradients", "optimizer"]),
    "TP2 CP2 DP2": Memory(optimizer_step="host"),
}
IN_TURNS = ("TP2 CP2", "interleaved PP2 DP2")
# Whole steps, in which advantages or ratios join the tokens of a response across ranks.
WHOLE = [
    *((layout, "PPO") for layout in ("TP2", "TP2+SP", "PP2", "CP3", "TP4+SP")),
    *((layout, "PPO") for layout in ("interleaved PP2 DP2", "TP2 PP2 CP2", "TP2 CP2 DP2")),
    ("TP2 interleaved PP2 CP2 recompute", "PPO"),
    *((layout, "GSPO") for layout in ("CP3", "TP2 PP2 CP2")),
    *((layout, f"{name} in turns") for layout in IN_TURNS for name in ("PPO", "GSPO")),
    *((layout, f"{name} in turns") for layout in IN_TURNS for name in ("GMPO", "BYPASS")),
]
SUPERVISED = ["PP2", "TP2 CP2"]


def slow_if_wide(cases):
    """Each case starts with its layout. Those of eight ranks are slow."""
    wide = {layout for layout, (ranks, _) in LAYOUTS.items() if ranks == 8}
    return [
        pytest.param(*case, marks=[pytest.mark.slow] if case[0] in wide else []) for case in cases
    ]


def algorithm_for(model):
    if model == "untied":
        return {
            "kl": {"coef": 3.0, "estimator": "exact"},
            "loss_aggregation": "seq_mean_token_mean",
        }
    return {"entropy_coef": 0.05, "kl": {"coef": 0.3}}


def three_steps(world, actor, recompute="none", memory=None, **axes):
    """The weights at the start and the end, and whatever of them this rank holds a copy of."""
    with stack(world, actor, **axes) as s:
        from megarl.training.actor import Actor

        settings = Optimizer(eps=1e-3, grad_clip=0.1)
        learner = Actor(s.load(recompute=recompute), Algorithm(), settings, memory)
        parameters = learner.network.parameters
        start = s.whole(parameters)
        for _ in range(3):
            learner.update(s.pack(BATCHES["ragged"], budget=40)[0], lr=1e-2)
        pieces = [
            (piece, entry.dim, p.detach().narrow(entry.dim, piece.offset, piece.length).clone())
            for entry, p in parameters
            for piece in held(entry, Place.of(s.groups))
        ]
        return start, s.whole(parameters), pieces


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    pairs = {}
    for name, fields in MODELS.items():
        folder = tmp_path_factory.mktemp("model")
        actor = write_model(folder / "actor", **fields)
        pairs[name] = {"actor": actor, "older": nudged(actor, folder / "older", 0.05)}
    return pairs


@pytest.fixture(scope="module")
def whole_steps(models):
    older = models["tied"]["older"]
    head = steps.write_value_head(older.parent / "head.safetensors", 48)
    found = {}
    for suffix, batch in (("", BATCHES["ragged"]), (" in turns", EPISODES)):
        samples = steps.with_engine_logprobs(deepcopy(batch), older)
        for name in ("PPO", "GSPO", "GMPO", "BYPASS"):
            own = {"head": head, "samples": samples, "algorithm": getattr(steps, name)}
            found[name + suffix] = models["tied"] | own
    return found


@pytest.fixture(scope="module")
def results(models, whole_steps, tmp_path_factory):
    """One launch for each number of ranks, made when a case first needs it."""
    calls = {ranks: {} for ranks, _ in LAYOUTS.values()}
    for case in CASES:
        (ranks, axes), model, batch = LAYOUTS[case[0]], *case[1:]
        arguments = {"samples": BATCHES[batch], "algorithm": algorithm_for(model)}
        calls[ranks][case] = megarl_update, models[model] | arguments | axes
    for layout in STEPPED:
        ranks, axes = LAYOUTS[layout]
        memory = {"memory": OFFLOADED.get(layout)}
        calls[ranks][layout] = three_steps, {"actor": models["tied"]["actor"], **memory, **axes}
    for layout, name in WHOLE:
        ranks, axes = LAYOUTS[layout]
        calls[ranks][layout, name] = steps.megarl_step, whole_steps[name] | axes
    for layout in IN_TURNS:
        ranks, axes = LAYOUTS[layout]
        arguments = {"samples": EPISODES, "algorithm": algorithm_for("untied")}
        calls[ranks][layout, "GRPO in turns"] = megarl_update, models["untied"] | arguments | axes
    for layout in SUPERVISED:
        ranks, axes = LAYOUTS[layout]
        arguments = {"actor": models["tied"]["actor"], "samples": TURNS}
        calls[ranks][layout, "SFT"] = megarl_supervised_update, arguments | axes
    done = {}

    def result(layout, key):
        ranks = LAYOUTS[layout][0]
        if ranks not in done:
            done[ranks] = None  # a failed launch is not repeated for each of its cases
            done[ranks] = on_ranks(ranks, calls[ranks], tmp_path_factory.mktemp("ranks"))
        return done[ranks][key]

    return result


@pytest.mark.parametrize(("layout", "model", "batch"), slow_if_wide(CASES))
def test_gradients(results, models, layout, model, batch):
    expected = plain_update(**models[model], samples=BATCHES[batch], algorithm=algorithm_for(model))
    assert_same_update(results(layout, (layout, model, batch))[0], expected)


@pytest.mark.parametrize("layout", [None, *IN_TURNS])
def test_an_episode_of_several_lines_counts_as_one_response(world, results, models, layout):
    arguments = models["untied"] | {"samples": EPISODES, "algorithm": algorithm_for("untied")}
    if layout:
        ours = results(layout, (layout, "GRPO in turns"))[0]
    else:
        ours = megarl_update(world, **arguments)
    assert_same_update(ours, plain_update(**arguments, dtype=torch.float64))


ALONE = [(None, name + suffix) for name in ("PPO", "GSPO") for suffix in ("", " in turns")]
ALONE += [(None, "GMPO"), (None, "BYPASS")]


@pytest.mark.parametrize(("layout", "name"), slow_if_wide([*ALONE, *WHOLE]))
def test_whole_steps_of_actor_and_critic(world, results, whole_steps, layout, name):
    arguments = whole_steps[name]
    ours = results(layout, (layout, name))[0] if layout else steps.megarl_step(world, **arguments)
    for found, expected in zip(ours, steps.plain_step(**arguments), strict=True):
        assert_same_update(found, expected)


def test_an_episode_that_needs_one_ratio_keeps_to_the_token_budget(world, whole_steps):
    samples = whole_steps["GSPO in turns"]["samples"]
    with stack(world, whole_steps["GSPO"]["actor"]) as s:
        (update,) = s.pack(samples, Algorithm(**steps.GSPO), budget=1)
    assert max(map(len, update.samples)) == 1
    assert len(update.packs) > len(samples)


@pytest.mark.parametrize(("limit", "passes"), [("token_k2", 0), ("seq_max_k2", 1)])
def test_only_a_limit_on_responses_costs_the_head_a_pass(world, models, limit, passes):
    with stack(world, models["tied"]["actor"]) as s:
        from megarl.training.actor import Actor

        settings = Algorithm(rejection={limit: 0.1})
        (update,) = s.pack(BATCHES["ragged"], settings)
        with patch.object(Head, "score", autospec=True, side_effect=Head.score) as score:
            Actor(s.load(), settings, Optimizer()).compute_gradients(update)
    assert score.call_count == passes


@pytest.mark.parametrize("layout", [None, *SUPERVISED])
def test_supervised_gradients(world, results, models, layout):
    actor = models["tied"]["actor"]
    if layout:
        ours = results(layout, (layout, "SFT"))[0]
    else:
        ours = megarl_supervised_update(world, actor, TURNS)
    assert_same_update(ours, plain_supervised_update(actor, TURNS))
    assert "training/rollout_logprob_gap" not in ours[0]


@pytest.mark.parametrize("layout", slow_if_wide((layout,) for layout in STEPPED))
def test_copies_stay_equal_and_follow_one_rank(world, results, models, layout):
    folder = models["tied"]["actor"]
    _, alone, _ = three_steps(world, folder)
    ranks = results(layout, layout)
    source = dict(plain_model(folder).named_parameters())
    for start, end, pieces in ranks:
        assert start.keys() == source.keys()
        for name, p in source.items():
            assert start[name].equal(p), name  # so also 101 rows, with no padding
            assert (end[name] - alone[name]).norm() < 1e-3 * (alone[name] - p).norm(), name
        for piece, dim, own in pieces:
            assert own.equal(ranks[0][1][piece.name].narrow(dim, piece.start, piece.length)), piece


def test_the_one_shard_batch_is_what_it_claims():
    from megarl.data.packing import build_pack

    rows = [
        len(build_pack([[s] for s in BATCHES["one shard"]], {}, 4, rank).rows) for rank in range(4)
    ]
    assert rows == [0, 0, 0, 2]
