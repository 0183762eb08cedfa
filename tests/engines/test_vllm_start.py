"""The choice of an engine, and what vLLM is started with. None of this needs vLLM."""

import os
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig, Qwen3_5Config

from megarl.cluster import allocator
from megarl.config.load import load_config
from megarl.engines import choice, vllm_process
from megarl.engines.vllm_arguments import engine_arguments
from megarl.engines.vllm_latent import latent_norms
from megarl.errors import InputError
from megarl.models.families import family_named
from tests.support.families import MIXTURES
from tests.support.models import BASE


class AllBut(list):
    """The names of a vLLM that has every argument except these."""

    def __contains__(self, name):
        return name not in list(self)


def spec_of(model_type="llama", **fields):
    config = BASE | {"model_type": model_type, "head_dim": 64} | fields
    return family_named(model_type).read(config, 256)


def config_of(*settings):
    decided = ["model.dtype=bfloat16", "memory={kv_cache_gib: 1, engine_sleep: true}"]
    return load_config("tiny", [*decided, *settings])


def arguments(*settings, spec=None, lacks=()):
    return engine_arguments(config_of(*settings), spec or spec_of(), {"own": 1}, AllBut(lacks))


@pytest.fixture
def installed(monkeypatch):
    versions = {"torch": "2.11.0", "vllm": "0.26.0"}
    monkeypatch.setattr(choice, "installed_version", versions.get)
    return versions


def chosen(*settings, spec=None):
    spec = spec or spec_of()
    engine = choice.choose_engine(config_of(*settings), spec, gpu=True, starts=True)
    return engine, " ".join(choice.engine_notes(engine, spec))


def test_a_hybrid_gets_the_portable_engine_and_no_more_sequences_than_states(installed):
    spec = spec_of("qwen3_5_text", num_hidden_layers=4, head_dim=256)
    assert chosen(spec=spec)[0] == "vllm_portable"
    given = arguments(spec=spec)
    # A state is 32 x 128 x 128 x 4 + 3 x 8192 x 2 bytes, so a block has 1,056 tokens of 2,048.
    assert given["max_num_seqs"] == 2**30 // (4 * 1056 * 2048)
    assert given["language_model_only"]
    assert not given["enable_prefix_caching"]
    next_spec = spec_of("qwen3_next", num_hidden_layers=4)
    assert "language_model_only" not in arguments(spec=next_spec)


def test_auto_takes_the_fast_engine_where_it_can_run_and_else_says_why(installed, monkeypatch):
    assert chosen() == ("vllm", "")
    assert "because rollout.engine is vllm_portable" in chosen("rollout.engine=vllm_portable")[1]

    installed.update(torch="2.14.0", vllm="0.36.0")
    engine, notes = chosen()
    assert engine == "vllm_portable"
    assert "bursts are off, because the fast engine needs vLLM 0.26.0, and this is 0.36.0" in notes
    assert "never run on a GPU with torch 2.14.0 or vllm 0.36.0" in notes
    assert "bfloat16" not in notes
    with pytest.raises(InputError, match=r"needs vLLM 0\.26\.0.*rollout\.engine=auto"):
        chosen("rollout.engine=vllm")

    installed.update(torch="2.11.0", vllm="0.24.0")
    assert "rounds logits to bfloat16" in chosen()[1]

    installed.update(vllm="0.26.0")
    monkeypatch.setattr(family_named("llama"), "bursts", False)
    engine, notes = chosen()
    assert engine == "vllm_portable"
    assert "can't decode a llama model" in notes


def test_what_no_vllm_engine_can_run_is_refused(installed):
    with pytest.raises(InputError, match="vllm_portable needs a GPU"):
        choice.choose_engine(config_of("rollout.engine=vllm_portable"), spec_of(), False, True)
    for version, found in (("", "none"), ("0.9.2", "0.9.2")):
        installed["vllm"] = version
        with pytest.raises(InputError, match=f"or newer, and found {found}"):
            chosen()

    installed["vllm"] = "0.36.0"
    with pytest.raises(InputError, match=r"rollout\.temperature"):
        chosen("rollout.temperature=0.005")
    sliding = spec_of("mixtral", sliding_window=4, num_local_experts=4, num_experts_per_tok=2)
    with pytest.raises(InputError, match="routing_replay=trainer"):
        chosen(spec=sliding)
    assert chosen("algorithm.routing_replay=trainer", spec=sliding)[0] == "vllm_portable"


def test_smolvlm2_is_refused_without_the_package_that_its_processor_needs(installed):
    spec = replace(spec_of(), family="smolvlm")
    with pytest.raises(InputError, match="num2words"):
        chosen(spec=spec)
    installed["num2words"] = "0.5.14"
    assert chosen(spec=spec)[0] == "vllm_portable"


def test_flash_attention_is_asked_for_where_it_can_run():
    assert arguments()["attention_backend"] == "FLASH_ATTN"
    assert arguments("rollout.vllm.attention_backend=X")["attention_backend"] == "X"
    version = "rollout.vllm.attention_config={flash_attn_version: 2}"
    assert arguments(version)["attention_backend"] == "FLASH_ATTN"
    for setting in (
        "model.dtype=float32",
        "rollout.vllm.kv_cache_dtype=fp8",
        "rollout.vllm.attention_config={backend: TRITON_ATTN}",
    ):
        assert "attention_backend" not in arguments(setting), setting
    assert "attention_backend" not in arguments(spec=replace(spec_of(), head_dim=12))


def test_flashinfer_stays_out_unless_asked_for():
    assert arguments()["enable_flashinfer_autotune"] is False
    tuned = "rollout.vllm.kernel_config={enable_flashinfer_autotune: true}"
    assert "enable_flashinfer_autotune" not in arguments(tuned)

    def compilation(text):
        settings = "rollout.tp=2", f"rollout.vllm.compilation_config={text}"
        return arguments(*settings)["compilation_config"]

    off = {"fuse_allreduce_rms": False}
    assert arguments("rollout.tp=2")["compilation_config"] == {"pass_config": off}
    assert compilation("{mode: 3, pass_config: {enable_sp: true}}") == {
        "mode": 3,
        "pass_config": off | {"enable_sp": True},
    }
    assert compilation("{pass_config: {fuse_allreduce_rms: true}}")["pass_config"] != off
    with pytest.raises(InputError, match="must map names to values"):
        compilation("3")


@pytest.mark.parametrize(
    ("given", "mode"),
    [("FULL", "FULL_DECODE_ONLY"), ("full", "FULL_DECODE_ONLY"), ("NONE", "NONE")],
)
def test_no_graph_of_a_whole_step_reads_prompts(given, mode):
    setting = f"rollout.vllm.compilation_config={{cudagraph_mode: {given}}}"
    assert arguments(setting)["compilation_config"] == {"cudagraph_mode": mode}


def test_an_argument_that_is_fixed_or_unknown_is_refused():
    with pytest.raises(InputError, match="own is set by megarl"):
        arguments("rollout.vllm.own=2")
    with pytest.raises(InputError, match="odd is unknown to vLLM"):
        arguments("rollout.vllm.odd=2", lacks=["odd"])
    with pytest.raises(InputError, match="no argument load_format"):
        arguments(lacks=["load_format"])


def test_each_device_has_its_own_compile_cache(monkeypatch):
    for index in (4, 0):
        monkeypatch.setenv("VLLM_CACHE_ROOT", "/cache")
        for _ in range(2):
            vllm_process.use_cache_of(torch.device("cuda", index))
            assert os.environ["VLLM_CACHE_ROOT"] == f"/cache/device{index}"


@pytest.mark.parametrize("variable", ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"])
def test_expandable_segments_are_off_for_the_start_and_other_options_stay(variable, monkeypatch):
    calls = []
    monkeypatch.setattr(torch._C, "_accelerator_setAllocatorSettings", calls.append)
    monkeypatch.setenv(variable, "max_split_size_mb:64")
    allocator.stop_expandable_segments()
    assert not calls
    monkeypatch.setenv(variable, "max_split_size_mb:64, expandable_segments:True")
    allocator.stop_expandable_segments()
    assert calls == [os.environ[variable]] == ["max_split_size_mb:64,expandable_segments:False"]
    allocator.start_expandable_segments()
    assert calls[1:] == ["max_split_size_mb:64,expandable_segments:True"]


def test_transformers_gets_back_the_config_class_that_vllm_replaces(monkeypatch):
    class OfVllm(PreTrainedConfig):
        model_type = "qwen3_5"

    monkeypatch.setattr(CONFIG_MAPPING, "_extra_content", {})
    with vllm_process.keeping_config_class("qwen3_5"):
        AutoConfig.register("qwen3_5", OfVllm, exist_ok=True)
        assert CONFIG_MAPPING["qwen3_5"] is OfVllm
    assert CONFIG_MAPPING["qwen3_5"] is Qwen3_5Config


def test_the_norms_of_latents_get_the_trainers_epsilon(monkeypatch):
    class Layer:
        def __init__(self):
            self.norms = [SimpleNamespace(variance_epsilon=1e-2) for _ in range(2)]
            self.self_attn = SimpleNamespace(
                q_a_layernorm=self.norms[0], kv_a_layernorm=self.norms[1]
            )

    module = SimpleNamespace(DeepseekV2DecoderLayer=Layer)
    monkeypatch.setitem(sys.modules, "vllm.model_executor.models.deepseek_v2", module)
    with latent_norms(spec_of(**MIXTURES["deepseek_v3"])):
        assert [norm.variance_epsilon for norm in Layer().norms] == [1e-6, 1e-6]
    assert [norm.variance_epsilon for norm in Layer().norms] == [1e-2, 1e-2]


@pytest.mark.parametrize(
    ("setting", "fields", "need"),
    [
        ("rollout.tp=2", {}, "rollout.tp=1"),
        ("rollout.tp=1", {"model_type": "mistral", "sliding_window": 4}, "no sliding window"),
        ("model.dtype=float32", {}, "model.dtype=bfloat16"),
        ("rollout.engine=embedded", {}, "the fast engine"),
        ("rollout.engine=vllm_portable", {}, "the fast engine"),
        ("rollout.tp=1", {"model_type": "granite"}, "one of the families"),
        ("rollout.tp=1", {"head_dim": 80}, "heads of size"),
        ("rollout.tp=1", {"intermediate_size": 100}, "hidden and MLP sizes"),
    ],
)
def test_fused_decoding_refuses_what_it_cant_run(setting, fields, need, installed):
    assert chosen("rollout.fused_decode=true")[0] == "vllm"
    with pytest.raises(InputError, match=f"rollout.fused_decode needs {need}"):
        chosen("rollout.fused_decode=true", setting, spec=spec_of(**fields))
    assert chosen(setting, spec=spec_of(**fields))[0]  # `auto` refuses nothing


@pytest.mark.parametrize(
    ("setting", "major", "fuses"),
    [
        ("rollout.tp=1", 9, True),
        ("rollout.fp8=true", 9, True),
        ("rollout.tp=1", 8, False),
        ("rollout.tp=2", 9, False),
        ("rollout.fused_decode=false", 9, False),
        ("rollout.fused_decode=true", 8, True),
    ],
)
def test_decoding_is_fused_unasked_only_on_hopper(setting, major, fuses):
    assert choice.fuses_decoding(config_of(setting), spec_of(), (major, 0)) is fuses
