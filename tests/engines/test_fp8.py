"""FP8 without a GPU: the rounding, the embedded engine, vLLM's storage, the settings, the plan."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from megarl.config.algorithm import Algorithm, Optimizer
from megarl.config.load import load_config
from megarl.config.schema import Model
from megarl.data.summaries import summarise
from megarl.engines import choice
from megarl.engines.embedded import EmbeddedEngine
from megarl.engines.fp8 import FP8, rounded
from megarl.engines.vllm_fp8 import fp8_experts, fp8_matrices, fp8_parameters
from megarl.errors import InputError, RunError
from megarl.memory.workload import Workload
from megarl.models.backend import choose_backend
from megarl.models.folder import weight_files
from megarl.models.fp8 import ALIGNMENT, ROLLOUT_FAMILIES, check_fp8_card, check_fp8_model
from megarl.models.spec import read_spec
from megarl.models.table import tensor_shapes
from megarl.monitor.alarm import GapAlarm
from megarl.reshard.canvas import check_loaded
from megarl.reshard.expert_weights import (
    MATRICES,
    ExpertPart,
    ExpertShard,
    ExpertUpdate,
    ExpertWeights,
    StackedExperts,
)
from tests.engines.test_vllm_start import arguments, config_of, spec_of
from tests.support.engines import PLAIN, draws, file_tensors, gap, load, rest_of, started
from tests.support.families import FAMILIES, MIXTURES, write_family
from tests.support.fp8 import round_by_table, round_model
from tests.support.models import make_samples, plain_model, write_model
from tests.support.processes import megarl, on_ranks, read_jsonl
from tests.support.training import TEMPERATURE, stack

SHAPE = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 1}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 32}
MLP = "model.layers.0.mlp."


def write(folder, family):
    if family in FAMILIES | MIXTURES:
        return write_family(folder, family)
    return write_model(folder, model_type=family)


def test_each_row_is_rounded_by_its_own_largest_value():
    # With a scale of 1, steps are 2 between 16 and 32, and the least number is 1/512.
    matrix = torch.tensor([[448, 17, 19.1, 0.0009], [0, 0, 0, 0], [-3.5, 0.15, 0, 1]])
    expected = [[448, 16, 20, 0], [0, 0, 0, 0], [-3.5, 20 / 128, 0, 1]]
    assert rounded(matrix).tolist() == expected
    noise = torch.randn(3, 40, 50, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(rounded(noise), round_by_table(noise))


@pytest.mark.parametrize("rounding", [rounded, round_by_table])
def test_a_value_halfway_between_two_numbers_goes_to_the_even_one(rounding):
    matrix = torch.tensor([[448, 17, 19, -19, 31, 3 / 1024]])
    assert rounding(matrix).tolist() == [[448, 16, 20, -20, 32, 2 / 512]]


@pytest.mark.parametrize(("family", "tp"), [("llama", 2), ("qwen2_moe", 1), ("granitemoe", 1)])
def test_the_embedded_engine_samples_from_the_rounded_model(family, tp, world, tmp_path):
    folder = write(tmp_path, family)
    engine = EmbeddedEngine(read_spec(folder, 1), torch.float32, world.device, fp8_tp=tp)
    model = plain_model(folder)

    def sample():
        load(engine, model, world.device, torch.float32)
        return rest_of(started(engine, draws(9), 2, replace(PLAIN, max_tokens=6)))

    samples = sample()
    assert gap(round_model(plain_model(folder), tp), samples) < 1e-5
    assert gap(model, samples) > 1e-3
    for name, tensor in file_tensors(model, world.device, torch.float32).items():
        assert engine.holds(name, tensor), name
        assert not engine.holds(name, 2 * tensor + 1), name

    engine.sleep()
    assert [s.logprobs.tolist() for s in sample()] == [s.logprobs.tolist() for s in samples]
    with pytest.raises(RunError, match="left out"):
        engine.load_weights([])


def module_tree(parameters):
    """Modules that have these parameters, by their dotted names."""
    root = nn.Module()
    for name, tensor in parameters.items():
        module = root
        *path, leaf = name.split(".")
        for step in path:
            if not hasattr(module, step):
                module.add_module(step, nn.Module())
            module = getattr(module, step)
        module.register_parameter(leaf, nn.Parameter(tensor, requires_grad=False))
    return root


def vllm_rank(dtype=FP8):
    """One of two ranks of a layer of SHAPE and HEADS, as vLLM keeps it."""
    shapes = {
        "self_attn.qkv_proj": (64 + 32 + 32, 128),
        "self_attn.o_proj": (128, 64),
        "mlp.gate_up_proj": (384, 128),
        "mlp.down_proj": (128, 192),
    }
    parameters = {}
    for name, shape in shapes.items():
        parameters[f"model.layers.0.{name}.weight"] = torch.zeros(shape, dtype=dtype).T
        parameters[f"model.layers.0.{name}.weight_scale"] = torch.zeros(shape[0], 1)
    return module_tree(parameters)


def widened(model, module):
    layer = model.get_submodule(module)
    return layer.weight.T.float() * layer.weight_scale


@pytest.mark.parametrize("rank", [0, 1])
def test_a_shard_that_ends_inside_a_block_of_128_rows_keeps_its_values(rank):
    spec = spec_of(**SHAPE, **HEADS)
    model = vllm_rank()
    addresses = [parameter.data_ptr() for parameter in model.parameters()]
    tensors = {name: torch.randn(shape) for name, shape in tensor_shapes(spec).items()}
    steps = torch.tensor([1.0, 10, 100]).repeat_interleave(128)[:, None].expand(384, 128)
    own = slice(192 * rank, 192 * (rank + 1))
    other = slice(192 * (1 - rank), 192 * (2 - rank))
    tensors[MLP + "gate_proj.weight"] = steps.clone()
    tensors[MLP + "gate_proj.weight"][other] = math.nan  # as a sync leaves it
    tensors[MLP + "down_proj.weight"][:, other] = math.nan

    matrices = fp8_matrices(model, spec, 2, rank)
    (others,) = matrices.load([tensors])
    assert not any("_proj" in name for name in others)
    gate, up = widened(model, MLP + "gate_up_proj").chunk(2)
    torch.testing.assert_close(gate, steps[own])
    torch.testing.assert_close(up, round_by_table(tensors[MLP + "up_proj.weight"][own]))
    down = round_by_table(tensors[MLP + "down_proj.weight"][:, own])
    torch.testing.assert_close(widened(model, MLP + "down_proj"), down)
    q, k, v = (tensors[f"model.layers.0.self_attn.{x}_proj.weight"] for x in "qkv")
    qkv = round_by_table(torch.cat([q.chunk(2)[rank], k, v]))  # both ranks have the one KV head
    torch.testing.assert_close(widened(model, "model.layers.0.self_attn.qkv_proj"), qkv)

    assert addresses == [parameter.data_ptr() for parameter in model.parameters()]
    assert fp8_parameters(model, spec) == dict(model.named_parameters()).keys()
    assert matrices.holds(MLP + "gate_proj.weight", steps)
    assert not matrices.holds(MLP + "gate_proj.weight", 2 * steps), "only its scales differ"
    check_loaded(model.named_parameters())
    list(fp8_matrices(model, spec, 2, 1 - rank).load([tensors]))
    with pytest.raises(RunError, match="weight_scale holds NaN"):
        check_loaded(model.named_parameters())


def test_a_vllm_that_keeps_its_weights_otherwise_is_refused():
    spec = spec_of(**SHAPE, **HEADS)
    for model, tp in ((vllm_rank(torch.bfloat16), 2), (vllm_rank(), 1)):
        with pytest.raises(InputError, match=r"doesn't keep .*_proj\.weight in FP8"):
            fp8_matrices(model, spec, tp, 0)


def test_experts_that_arrive_in_slices_are_scaled_by_whole_rows():
    spec = spec_of("mixtral", **SHAPE | {"intermediate_size": 16}, num_local_experts=2)
    shard = ExpertShard(range(2), range(8, 16))
    prefix = "model.layers.0.block_sparse_moe.experts."
    parameters = {}
    for name, shape in (("w13_weight", (2, 16, 128)), ("w2_weight", (2, 128, 8))):
        parameters[prefix + name] = torch.zeros(shape, dtype=FP8)
        parameters[f"{prefix}{name}_scale"] = torch.zeros(*shape[:2], 1)
    model = module_tree(parameters)
    experts = fp8_experts(model, spec, shard)
    stacked = StackedExperts(torch.randn(2, 32, 128), torch.randn(2, 128, 16))
    whole = ExpertWeights(ExpertShard(range(2), range(16)), {0: stacked})
    parts = [
        ExpertPart(0, matrix, ExpertShard(range(2), neurons), hidden)
        for matrix in MATRICES
        for hidden in (range(100), range(100, 128))
        for neurons in (range(8, 12), range(12, 16))
    ]

    def sync(parts, fingerprints):
        update = ExpertUpdate(fingerprints, ((part, whole.view(part)) for part in parts))
        list(experts.load([], update))

    fingerprints = whole.fingerprint(0)[None]
    sync(parts, fingerprints)
    gate_up = torch.cat([stacked.gate_up[:, 8:16], stacked.gate_up[:, 24:]], dim=1)
    for name, expected in (("w13_weight", gate_up), ("w2_weight", stacked.down[:, :, 8:])):
        found = parameters[prefix + name].float() * parameters[f"{prefix}{name}_scale"]
        torch.testing.assert_close(found, round_by_table(expected))
    with pytest.raises(RunError, match="left out weights of expert 0"):
        sync(parts[1:], fingerprints)
    with pytest.raises(RunError, match="is not the trainer's"):
        sync(parts, fingerprints.flip(1))


def test_vllm_starts_in_fp8_only_when_asked():
    spec = spec_of("qwen3_moe")
    assert arguments(spec=spec)["quantization"] is None
    assert arguments("rollout.fp8=true", spec=spec)["quantization"] == "fp8_per_channel"
    with pytest.raises(InputError, match="set by megarl"):
        arguments("rollout.fp8=true", "rollout.vllm.quantization=awq")


def test_fp8_rollouts_turn_importance_weights_on():
    def level(*settings):
        return load_config("tiny", ["rollout.fp8=true", *settings]).algorithm.importance.level

    assert level() == "token"
    assert level("algorithm.importance.level=none") == "none"
    assert level("algorithm.old_logprobs=engine") == "none"  # its ratio is the correction
    assert level("algorithm={name: sft, kl: {coef: 0}}") == "none"
    assert load_config("tiny", ["model.fp8=true"]).algorithm.importance.level == "none"
    with pytest.raises(InputError, match=r"rollout\.fp8.*top_p"):
        level("rollout.top_p=0.9")


def test_what_cant_work_is_refused_by_name(monkeypatch):
    rollouts, training = config_of("rollout.fp8=true"), config_of("model.fp8=true", "parallel.tp=2")
    with pytest.raises(InputError, match=r"rollout\.fp8 can't quantise a phi3 model"):
        check_fp8_model(rollouts, spec_of("phi3"))
    with pytest.raises(InputError, match=r"model\.fp8 can't train .* qwen3_next"):
        check_fp8_model(training, spec_of("qwen3_next", num_hidden_layers=4))
    with pytest.raises(InputError, match=r"part of the MLP is 24\. Lower parallel\.tp"):
        check_fp8_model(training, spec_of(hidden_size=64, intermediate_size=48))
    with pytest.raises(InputError, match=r"model\.lora .* Remove model\.fp8"):
        config_of("model.fp8=true", "model.lora.rank=4")
    with pytest.raises(InputError, match=r"model\.fp8 needs Transformer Engine's layers: no GPU"):
        choose_backend(Model(path="m", fp8=True), torch.device("cpu"))

    check_fp8_card("model.fp8", (8, 9))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    with pytest.raises(InputError, match=r"model\.fp8 needs a GPU with FP8.* 8\.0"):
        choose_backend(Model(path="m", fp8=True), torch.device("cuda"))

    for version, spec, message in (
        ("0.24.0", spec_of(**SHAPE), r"needs vLLM 0\.26\.0 or newer"),
        ("0.26.0", spec_of(**SHAPE, head_dim=24), "a head is 24"),
    ):
        monkeypatch.setattr(choice, "installed_version", lambda _, version=version: version)
        with pytest.raises(InputError, match=message):
            choice.choose_engine(rollouts, spec, gpu=True, starts=True)


def test_the_alarm_allows_for_fp8_and_still_sees_a_growing_gap():
    assert GapAlarm(False).check(0.15)
    alarm = GapAlarm(False, fp8=True)
    assert alarm.check(0.5)
    assert not alarm.check(0.11)
    assert "up from 0.1100" in alarm.check(0.25)


def test_the_plan_counts_a_byte_for_each_weight_of_the_layers():
    spec = spec_of(**SHAPE, vocab_size=100, tie_word_embeddings=False)
    tables = 2 * 100 * 128

    def planned(*settings):
        return Workload(config_of(*settings), spec, None).engine_bytes(tables + 1000)

    assert planned("rollout.fp8=true") == 2 * tables + 1000
    assert planned() == planned("rollout={fp8: true, engine: embedded}") == 2 * tables + 2000


def test_a_run_corrects_for_the_gap_of_its_rounded_engine(tmp_path):
    settings = ["rollout.fp8=true", "memory.engine_sleep=true", "run.steps=2", "data.val=[]"]
    done = megarl("train", "tiny", *settings, f"run.dir={tmp_path}")
    assert "importance weights by token" in done.stdout + done.stderr
    assert "log-prob gap between" not in done.stderr
    gaps = [step["training/rollout_logprob_gap"] for step in read_jsonl(tmp_path / "metrics.jsonl")]
    assert np.all(np.array(gaps) > 1e-4)
    assert np.all(np.array(gaps) < 0.1)


def padded_and_plain(world, folder):
    """Megatron with FP8's settings and packs. Without Transformer Engine it rounds nothing."""
    samples = make_samples([(5, [1, 20]), (7, [9, 3])])
    with stack(world, folder) as s:
        from megarl.training.actor import Actor
        from megarl.training.network import Network
        from megarl.training.packer import Packer

        results = []
        for fp8 in (True, False):
            layers = replace(s.backend, fp8=fp8)
            files = weight_files(folder, s.spec)
            network = Network(s.spec, files, layers, s.groups, TEMPERATURE, "selective")
            assert bool(network.chunks[0].config.fp8) == fp8
            packer = Packer(s.spec, s.groups, Algorithm(), 30, alignment=ALIGNMENT if fp8 else 1)
            (update,) = packer(samples, summarise(samples, world), np.arange(1.0, 5)).updates
            actor = Actor(network, Algorithm(), Optimizer())
            actor.compute_gradients(update)
            results.append(({len(p.tokens) % 16 for p in update.packs}, actor.gradient_norm()))
        return results


@pytest.mark.slow
def test_packs_for_fp8_are_padded_and_experts_are_still_recomputed(tmp_path):
    case = padded_and_plain, {"folder": write(tmp_path / "model", "mixtral")}
    (((padded, norm), (plain, expected)),) = on_ranks(1, {"fp8": case}, tmp_path)["fp8"]
    assert padded == {0} != plain
    assert norm == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
def test_verify_holds_for_adapters_and_sliced_experts():
    settings = ["model.path=builtin:tiny-moe", "model.lora.rank=2", "parallel.pp=2"]
    done = megarl("verify", "tiny", *settings, "rollout={fp8: true, tp: 2}", "--json", ranks=2)
    checks = {check["name"]: check for check in json.loads(done.stdout)["checks"]}
    assert checks["engine log-probs"]["error"] > 1e-4 >= checks["actor log-probs"]["limit"]


@pytest.mark.slow
@pytest.mark.parametrize("family", ROLLOUT_FAMILIES)
def test_every_family_is_rounded_in_its_projections_alone(family, world, tmp_path):
    folder = write(tmp_path, family)
    engine = EmbeddedEngine(read_spec(folder, 1), torch.float32, world.device, fp8_tp=1)
    load(engine, plain_model(folder), world.device, torch.float32)
    samples = rest_of(started(engine, draws(9), 1, replace(PLAIN, max_tokens=4)))
    assert gap(round_model(plain_model(folder)), samples) < 1e-5
