"""Plans for mixtures of experts, against what real ranks allocate and against sums by hand."""

import runpy
import weakref
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megarl.cluster.layout import Layout
from megarl.config.algorithm import Algorithm, Optimizer
from megarl.config.load import load_config
from megarl.errors import InputError
from megarl.kernels import experts_torch
from megarl.memory import cost, report
from megarl.memory.hardware import GIB, USABLE, Hardware, find_card
from megarl.memory.layouts import open_layouts
from megarl.memory.nccl import trainer_nccl
from megarl.memory.parameters import most_parameters, shard, used_parameters
from megarl.memory.placement import placements
from megarl.memory.plan import choose
from megarl.memory.setup import Setup
from megarl.memory.startup import plan_on_gpus
from megarl.memory.workload import Workload
from megarl.models.blocks.block import PassSettings
from megarl.models.families import family_of
from megarl.models.router import Routing
from tests.support.families import write_family
from tests.support.processes import on_ranks
from tests.support.training import stack

TAIL = runpy.run_path(str(Path(__file__).parents[2] / "tools/tail_workload.py"))
TOKENS = 1024
SIZES = {"num_experts": 16, "num_experts_per_tok": 4, "num_hidden_layers": 2}
SIZES |= {"mlp_only_layers": [], "decoder_sparse_step": 1}


def spec_of(**changes):
    config = TAIL["model_config"]("MoE") | changes
    return family_of(config).read(config, 1)


TAIL_MOE = spec_of()
QWEN_30B = spec_of(num_hidden_layers=48, num_experts=128, tie_word_embeddings=False)
QWEN_235B = spec_of(
    num_hidden_layers=94,
    num_experts=128,
    tie_word_embeddings=False,
    hidden_size=4096,
    num_attention_heads=64,
    moe_intermediate_size=1536,
)
GRANITE = spec_of(
    model_type="granitemoe",
    architectures=["GraniteMoeForCausalLM"],
    num_hidden_layers=24,
    hidden_size=1024,
    num_attention_heads=16,
    num_key_value_heads=8,
    head_dim=64,
    intermediate_size=512,
    num_local_experts=32,
    vocab_size=49155,
)


def h100s(count):
    return Hardware(count, 80 * GIB * USABLE, find_card("H100"), host_bytes=512 * GIB)


def workload(*overrides, recipe="qwen3_30b_a3b", spec=QWEN_30B):
    return Workload(load_config(recipe, overrides), spec)


class Allocations(TorchDispatchMode):
    """The bytes of the tensors made in here. A kernel counts by its result, as it does on a GPU."""

    def __init__(self):
        super().__init__()
        self.live = {}
        self.peak = 0
        self.in_kernel = False

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        given = {id(storage) for storage in storages((args, kwargs))}
        result = function(*args, **kwargs or {})
        for storage in storages(result):
            if id(storage) not in given:
                self.live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, id(storage), None)
        if not self.in_kernel:
            self.peak = max(self.peak, self.now)
        return result

    @property
    def now(self):
        return sum(list(self.live.values()))

    def fused(self, kernel):
        def run(*arguments):
            self.in_kernel = True
            result = kernel(*arguments)
            self.in_kernel = False
            self.peak = max(self.peak, self.now)
            return result

        return run


def storages(values):
    return [x.untyped_storage() for x in tree_leaves(values) if isinstance(x, torch.Tensor)]


def on_a_rank(world, folder, routes=None, **axes):
    """Planned and real: the rank's parameters, and the bytes of one mixture's passes."""
    with stack(world, folder, dtype="bfloat16", **axes) as s, pytest.MonkeyPatch.context() as patch:
        from megarl.training.actor import Actor

        layout = s.groups.layout
        stage = s.groups.pp.rank()
        actor = Actor(s.load(), Algorithm(), Optimizer())
        matrices = [(entry, p.numel()) for entry, p in actor.network.parameters if p.ndim > 1]
        dense = sum(count for entry, count in matrices if not entry.stack)
        experts = sum(count for entry, count in matrices if entry.stack)
        optimized = sum(p.numel() for adam in actor._adams for p in adam.param_groups[0]["params"])
        results = {
            "shard": (shard(s.spec, layout, stage), (dense, experts)),
            "optimized": (shard(s.spec, layout, stage).optimized(layout), optimized),
        }

        (block,) = [block for block in s.spec.block_counts if block.expert_parameters]
        planned = block.activations(PassSettings(layout))
        mixture = actor.network.chunks[0].decoder.layers[0].mlp
        actor._allocate_gradients()
        own_tokens = TOKENS // layout.tp
        torch.manual_seed(world.rank)

        def routing():
            if routes is None:
                return Routing([stage])
            given = torch.tensor(routes).repeat(own_tokens // len(routes), 1)[:, None]
            return Routing([stage], given, torch.ones(own_tokens, 1, dtype=torch.bool))

        def forward():
            hidden = torch.randn(own_tokens, 1, block.hidden, dtype=torch.bfloat16)
            return mixture(hidden.requires_grad_(), routing())[0]

        with Allocations() as made:
            for name in ("sum_rows", "activate", "activate_backward"):
                patch.setattr(experts_torch, name, made.fused(getattr(experts_torch, name)))
            with torch.no_grad():
                forward()
            forward_peak = made.peak
            made.peak = 0
            output = forward()
            kept = made.now - output.nbytes
            output.backward(torch.ones_like(output))
        unit = 2 * TOKENS
        streams = 2 * block.hidden / layout.tp  # what comes in and goes out: the stage counts them
        peak = unit * (planned.kept + planned.backward_peak + streams) + 2 * planned.weight_gradient
        return results | {
            "kept": (unit * planned.kept, kept),
            "forward": (unit * (planned.forward_peak + streams), forward_peak),
            "backward": (peak, made.peak),
        }


def ratios(rank):
    return {name: rank[name][0] / rank[name][1] for name in ("kept", "forward", "backward")}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    sizes = SIZES | {"hidden_size": 256, "moe_intermediate_size": 96, "vocab_size": 128}
    return write_family(tmp_path_factory.mktemp("model"), "qwen3_moe", **sizes)


@pytest.fixture(scope="module")
def four_ranks(folder, tmp_path_factory):
    half_for_the_first = [[0, 1, 4, 8], [2, 3, 9, 12]]  # the most that one round takes
    cases = {
        "heaviest": {"ep": 4, "routes": half_for_the_first},
        "all on one rank": {"ep": 4, "routes": [[0, 1, 2, 3]]},
        "EP2 and TP2": {"ep": 2, "tp": 2, "sequence_parallel": True, "routes": [[0, 1, 2, 3]]},
        "ETP2 and PP2": {"etp": 2, "pp": 2},
    }
    calls = {name: (on_a_rank, {"folder": folder, **case}) for name, case in cases.items()}
    return on_ranks(4, calls, tmp_path_factory.mktemp("ranks"))


def test_one_rank_allocates_what_is_planned(world, folder):
    for name, ratio in ratios(on_a_rank(world, folder)).items():
        assert 0.95 < ratio < 1.15, name


def test_ranks_hold_the_planned_weights_and_optimizer_state(four_ranks):
    for name, ranks in four_ranks.items():
        assert all(rank["shard"][0] == rank["shard"][1] for rank in ranks), name
        planned, built = map(sum, zip(*(rank["optimized"] for rank in ranks), strict=True))
        assert planned == pytest.approx(built, rel=0.01), name


def test_no_routing_takes_more_than_planned_and_the_heaviest_takes_that(four_ranks):
    for name, ranks in four_ranks.items():
        assert min(min(ratios(rank).values()) for rank in ranks) > 0.95, name
    for name in ("heaviest", "EP2 and TP2", "ETP2 and PP2"):
        assert max(ratios(four_ranks[name][0]).values()) < 1.15, name


def test_sizes_are_the_published_ones():
    sizes = [
        (round(most_parameters(spec, Layout()) / 1e9, 1), round(used_parameters(spec) / 1e9, 1))
        for spec in (GRANITE, QWEN_30B, QWEN_235B)
    ]
    assert sizes == [(1.3, 0.4), (30.5, 3.4), (235.1, 22.2)]


def test_the_fullest_stage_may_be_in_the_middle():
    spec = spec_of(num_hidden_layers=4, mlp_only_layers=[0, 3], vocab_size=64)
    attention = 2048 * 128 * (32 + 4 + 4 + 32)
    assert most_parameters(spec, Layout(4, pp=4)) == attention + 32 * 2048 * (1 + 3 * 768)


def test_the_engine_and_the_routes_by_hand():
    given = ["memory={kv_cache_gib: 6, engine_sleep: true}", "rollout.tp=1"]
    on, off = (
        choose(workload(*given, setting, spec=TAIL_MOE), h100s(1), [Layout()])
        for setting in ("algorithm.routing_replay=engine", "algorithm.routing_replay=none")
    )
    # vLLM's two buffers have 8,192 tokens x top 8 x 2,048 numbers each, and outlast a sleep.
    assert on.gpu[0]["update"]["buffers"] == pytest.approx(0.1 * GIB + 2 * 8192 * 8 * 2048 * 2)
    cached = 6 * GIB / (12 * 2 * 4 * 128 * 2)
    assert on.host["routes"] == 12 * 8 * (3 * 2048 * 6656 + cached)
    assert off.host["routes"] == 0


def test_a_sync_moves_only_the_experts_that_an_engine_holds():
    setup = choose(workload(), h100s(8), [Layout(8, ep=8, engine_tp=4)]).setup
    experts = 48 * 128 * 3 * 2048 * 768 * 2
    assert cost.hand_over(setup).node == experts / 4 * 7 / 8  # an eighth is there already


def test_the_plan_chooses_ep_and_keeps_what_is_set():
    (free,) = placements(workload(), h100s(8), {})
    assert free.fits and free.setup.layout.ep > 1 and free.setup.layout.etp == 1
    settings = report.settings(free)
    pasted = workload(*(f"{key}={settings[key]}" for key in settings if "memory" not in key))
    assert Layout.of(pasted.config, 8) == free.setup.layout
    (fixed,) = placements(workload(), h100s(8), {"ep": 2, "etp": 4})
    assert (fixed.setup.layout.ep, fixed.setup.layout.etp) == (2, 4)
    assert fixed.seconds > free.seconds
    with pytest.raises(InputError, match=r"parallel\.ep=3 can't split this model's 128 experts"):
        placements(workload("parallel.ep=3"), h100s(8), {"ep": 3})


def test_an_all_to_all_costs_nccls_buffers_for_each_peer_over_nvlink():
    def gib(card, *overrides, **axes):
        hardware = replace(h100s(16), card=find_card(card))
        setup = Setup(
            workload(*overrides), hardware, Layout(16, **axes), frozenset(), False, True, 0
        )
        return trainer_nccl(setup) / GIB

    def added(*overrides, **axes):
        return gib("H100", *overrides, **axes) - gib("H100 PCIe", *overrides, **axes)

    assert added() == 0
    assert added(ep=16) == pytest.approx(7 * 32 * 12 / 1024)  # the other eight are on another node
    assert added(tp=4) == pytest.approx(3 * 8 * 12 / 1024)
    assert added("rollout.sync_whole=true", tp=4) == 0


def test_a_run_without_ep_is_told_of_a_layout_with_it():
    with pytest.raises(InputError, match=r"keeps the maths:\n.*parallel\.ep=[248]"):
        plan_on_gpus(workload(), h100s(8), Layout(8, engine_tp=4))


@pytest.mark.parametrize(
    ("recipe", "spec", "gpus"),
    [
        ("gsm8k_granite", GRANITE, 1),
        ("qwen3_30b_a3b", QWEN_30B, 8),
        ("qwen3_30b_a3b_32gpus", QWEN_30B, 32),
        ("qwen3_235b", QWEN_235B, 128),
    ],
)
def test_a_recipe_fits_and_no_layout_is_much_faster(recipe, spec, gpus):
    work = workload(recipe=recipe, spec=spec)
    hardware = h100s(gpus)
    plan = plan_on_gpus(work, hardware, Layout.of(work.config, gpus))
    others = open_layouts(work, hardware, {"engine_tp": work.config.rollout.tp})
    assert plan.seconds < 1.02 * choose(work, hardware, others).seconds


def test_the_benchmark_fits_one_card(tmp_path):
    TAIL["write_recipe"](tmp_path)
    work = replace(workload(recipe=str(tmp_path / "recipe.yaml")), spec=TAIL_MOE)
    assert plan_on_gpus(work, h100s(1), Layout()).packings == [(16384, "none")]
