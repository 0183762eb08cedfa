"""The trainer's experts in bfloat16, on both back ends: on one rank, and on four with real NCCL.

Samples bring their routes, so that rounding flips no choice against float64 transformers.
"""

import importlib.util
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from megarl.kernels.experts import apply_experts
from megarl.models.blocks.experts import Router
from megarl.models.router import Routing, TopKRouter
from tests.support.families import MIXTURES, gpu_sizes, slack, write_family
from tests.support.mixtures import TEMPERATURE, Case, Oracle, through_megatron
from tests.support.models import rounding_errors
from tests.support.processes import ROOT, environment, on_ranks, run_cases

WIDE = {"hidden_size": 256, "head_dim": 64, "max_position_embeddings": 1024}
GROUPS = [(5, [1, 170, 80]), (1, [30, 2]), (130, [33, 3, 90, 121])]
LOGPROB_LIMIT = 0.2
GRADIENT_LIMIT = 0.1  # relative, for each tensor
ON_ONE_RANK = [Case(family, "replayed", {}) for family in MIXTURES]
ON_FOUR_RANKS = [
    Case("qwen2_moe", "replayed", {"ep": 2, "tp": 2, "sequence_parallel": True}, "selective", 1),
    Case("glm4_moe", "crowded", {"ep": 4}),  # three ranks get no token, and one gets rounds
    Case("granitemoe", "replayed", {"etp": 2, "pp": 2}, "full"),
]


def round_to_bfloat16(folder):
    """So that the trainer and transformers have the same weights. GLM's bias stays float32."""
    for path in folder.glob("*.safetensors"):
        tensors = {
            name: tensor.clone() if "e_score" in name else tensor.bfloat16().float()
            for name, tensor in load_file(path).items()
        }
        for name in tensors:
            if name.endswith("gate_up_proj_bias"):  # near a clamp, rounding decides the gradient
                tensors[name] /= 8
        save_file(tensors, path, {"format": "pt"})
    return folder


def make_oracle(root, family):
    folder = round_to_bfloat16(write_family(root / family, family, **WIDE | gpu_sizes(family)))
    # As its own old policy it clips no token, which rounding could otherwise decide.
    return Oracle(folder, GROUPS, budget=300, older=folder)


@pytest.fixture(scope="module")
def oracles(tmp_path_factory):
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    root = tmp_path_factory.mktemp("models")
    return {family: make_oracle(root, family) for family in MIXTURES}


@pytest.fixture(params=["torch", "te"])
def backend(request):
    if request.param == "te" and not importlib.util.find_spec("transformer_engine"):
        pytest.skip("needs Transformer Engine")
    return request.param


def calls(cases, oracles, backend):
    precision = {"dtype": "bfloat16", "backend": backend}
    return {
        case.family: (through_megatron, oracles[case.family].arguments(case) | precision)
        for case in cases
    }


def check(cases, results, oracles):
    """Prints every case's errors before it judges any."""
    failed = []
    for case in cases:
        ranks = results[case.family]
        metrics, gradients = ranks[0]["update"]
        oracle = oracles[case.family]
        exact_metrics, exact = oracle.update(case.samples, case.balance)
        errors = {
            name: ((gradients[name] - gradient).norm() / gradient.norm().clamp(min=1e-12)).item()
            for name, gradient in exact.items()
        }
        errors["norm"] = abs(metrics["norm"] / exact_metrics["norm"] - 1)
        logprobs = [float(rank["error"]) for rank in ranks]
        worst = sorted(errors.items(), key=lambda item: -item[1])[:3]
        print(case, "\n  log-probs:", logprobs, "\n  norm:", errors["norm"], "\n  worst:", worst)
        gradient_limit = GRADIENT_LIMIT * slack(case.family)
        rounding = rounding_errors(oracle.folder, oracle.samples(case.samples), TEMPERATURE)
        logprob_limit = max(LOGPROB_LIMIT, 2 * rounding.max())
        wrong = {name: error for name, error in errors.items() if not error < gradient_limit}
        if wrong or not all(error < logprob_limit for error in logprobs):
            failed.append((case, logprobs, wrong))
    assert not failed


def test_one_rank(oracles, backend, tmp_path):
    check(ON_ONE_RANK, on_ranks(1, calls(ON_ONE_RANK, oracles, backend), tmp_path), oracles)


def test_four_ranks(oracles, backend, tmp_path):
    (tmp_path / "cases").write_bytes(pickle.dumps(calls(ON_FOUR_RANKS, oracles, backend)))
    call = [
        "bash",
        ROOT / "tools/ranks_on_one_gpu.sh",
        "4",
        "-m",
        "tests.gpu.test_experts",
        tmp_path,
    ]
    done = subprocess.run(call, env=environment(), capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stdout + done.stderr
    ranks = [pickle.loads((tmp_path / f"rank{rank}").read_bytes()) for rank in range(4)]
    check(ON_FOUR_RANKS, {name: [rank[name] for rank in ranks] for name in ranks[0]}, oracles)


def test_a_layer_of_real_widths_repeats_exactly_and_never_waits_for_the_device():
    """With 1,001 tokens, groups have odd sizes. Experts 24 to 31 get none."""
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("torch's grouped product may wait on other cards")
    torch.manual_seed(0)
    device = torch.device("cuda")
    router = TopKRouter(Router(32, 8, normalized=True), 2048, torch.bfloat16, device)
    shapes = [(32, 1536, 2048), (32, 2048, 768)]
    stacks = [torch.empty(shape, dtype=torch.bfloat16, device=device) for shape in shapes]
    weights = [router.weight, *(stack.requires_grad_() for stack in stacks)]
    for weight in weights:
        weight.detach().normal_(0, 0.02)
    tokens = torch.randn(1001, 2048, dtype=torch.bfloat16, device=device, requires_grad=True)
    upstream = torch.randn_like(tokens)
    given = torch.rand(1001, 1, 24, device=device).argsort(2)[..., :8]
    is_given = torch.ones(1001, 1, dtype=torch.bool, device=device)

    def ours():
        for weight in weights:
            weight.main_grad = torch.zeros_like(weight, dtype=torch.float32)
        experts, shares = router(tokens, Routing([0], given, is_given), 0)
        output = apply_experts(tokens, experts, shares, *stacks, experts.numel())
        (by_tokens,) = torch.autograd.grad(output, tokens, upstream)
        return [output, by_tokens, *(weight.main_grad for weight in weights)]

    first = ours()
    torch.cuda.set_sync_debug_mode("error")
    try:
        second = ours()
    finally:
        torch.cuda.set_sync_debug_mode("default")

    wide = [tensor.detach().double().requires_grad_() for tensor in (tokens, *weights)]
    x, router_weight, gate_and_up, down = wide
    chosen = (x @ router_weight.T).gather(1, given[:, 0]).softmax(1)
    shares = x.new_zeros(1001, 32).scatter(1, given[:, 0], chosen)
    gate, up = (x @ gate_and_up.mT).chunk(2, 2)
    output = ((gate * gate.sigmoid() * up) @ down.mT * shares.T[..., None]).sum(0)
    exact = [output, *torch.autograd.grad(output, wide, upstream.double())]
    names = ["output", "tokens", "router", "gate_and_up", "down"]
    errors = {
        name: ((found - wanted).norm() / wanted.norm()).item()
        for name, found, wanted in zip(names, first, exact, strict=True)
    }
    print("relative errors:", errors)
    assert all(error < 0.02 for error in errors.values()), errors
    assert [name for name, a, b in zip(names, first, second, strict=True) if not a.equal(b)] == []


if __name__ == "__main__":  # one of test_four_ranks' ranks
    folder = Path(sys.argv[1])
    run_cases(pickle.loads((folder / "cases").read_bytes()), folder)
