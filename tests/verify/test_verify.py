"""`megarl verify` passes on sound layouts, and fails on faults planted in the real code."""

import json
import shutil
from dataclasses import replace

import pytest

import megatron_patches
from megarl.builtin.tiny_model import tiny_model
from megarl.verify.sizing import layers_that_fit
from tests.support.families import write_family
from tests.support.models import QWEN_1_5B
from tests.support.processes import megarl

pytestmark = pytest.mark.usefixtures("world")
LONGER = "rollout.max_response_tokens=12"


def swap_k_and_v_shards():
    from megarl.models.blocks import attention

    right = attention.interleaved

    def swapped(*arguments):
        entry = right(*arguments)
        entry.runs[-2:] = entry.runs[-1], entry.runs[-2]  # on the last TP rank alone
        return entry

    attention.interleaved = swapped  # loading and resharding agree with each other, and are wrong


def swap_k_and_v_for_the_engine():
    from megarl.engines.embedded import EmbeddedEngine

    load, other = EmbeddedEngine.load_weights, {"k_proj": "v_proj", "v_proj": "k_proj"}

    def rename(name):
        return ".".join(other.get(part, part) for part in name.split("."))

    EmbeddedEngine.load_weights = lambda self, buckets, experts: load(
        self, ({rename(name): t for name, t in bucket.items()} for bucket in buckets)
    )


def skip_the_cp_reduction():
    megatron_patches.apply(gpu=False, transformer_engine=False)
    from megatron.core.distributed import DistributedDataParallel

    DistributedDataParallel.finish_grad_sync = lambda self, **options: None


def skip_the_norms_reduction():
    megatron_patches.apply(gpu=False, transformer_engine=False)
    from megarl.models.builders.kit import RMSNorm

    build = RMSNorm.__init__

    def unmarked(self, *arguments, **options):
        build(self, *arguments, **options)
        self.weight.sequence_parallel = False

    RMSNorm.__init__ = unmarked


def skip_the_sync():
    from megarl.engines.embedded import EmbeddedEngine

    load = EmbeddedEngine.load_weights

    def only_once(self, buckets, experts):
        load(self, buckets)
        self.load_weights = lambda buckets, experts: list(buckets)

    EmbeddedEngine.load_weights = only_once


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        (4, "parallel.tp=2 parallel.pp=2 rollout.tp=2 algorithm.kl.estimator=exact"),
        (1, "algorithm.name=dr_grpo"),
        (4, "parallel.tp=2 parallel.cp=2 model.dtype=bfloat16 memory.engine_sleep=true"),
    ],
)
def test_a_sound_layout_passes(ranks, settings):
    done = megarl("verify", "tiny", "--json", LONGER, *settings.split(), ranks=ranks)
    report = json.loads(done.stdout)
    assert report["ok"]
    assert [check["ok"] for check in report["checks"]] == [True] * 9


@pytest.mark.parametrize(
    ("fault", "layout", "check", "tensor"),
    [
        (swap_k_and_v_shards, "tp", "actor log-probs", None),
        (swap_k_and_v_for_the_engine, "tp", "engine weights", "layers.0.self_attn.k_proj.weight"),
        (skip_the_cp_reduction, "cp", "each gradient", "embed_tokens.weight"),
        (skip_the_norms_reduction, "tp", "gradient copies", "layers.0.input_layernorm.weight"),
        (skip_the_sync, "pp", "engine weights", "embed_tokens.weight"),
    ],
)
def test_a_planted_fault_fails(fault, layout, check, tensor):
    arguments = ("verify", "tiny", LONGER, f"parallel.{layout}=2")
    lines = megarl(*arguments, ranks=2, status=1, before=fault).stdout.splitlines()
    assert any(line.startswith(check) and "FAIL" in line for line in lines)
    assert f"The first tensor that differs is model.{tensor or ''}" in lines[-1]


def ignore_the_window():
    megatron_patches.apply(gpu=False, transformer_engine=False)
    from megarl.models.attention import PackedAttention

    PackedAttention._lookback = lambda self, longest: None


def test_a_window_is_checked_though_samples_are_short_and_its_layers_are_left_out(tmp_path):
    # Id 3 is "even", which the responses are likely to have.
    folder = write_family(
        tmp_path, "qwen2-mixed", sliding_window=100, vocab_size=15, pad_token_id=3
    )
    shutil.copy(tiny_model() / "tokenizer.model", folder)
    arguments = ("verify", "tiny", LONGER, f"model.path={folder}", "data.max_prompt_tokens=200")
    sound = megarl(*arguments, "--layers=2")
    assert "2 of 3 layers, a window of 3 for 100" in sound.stdout
    faulty = megarl(*arguments, "--layers=2", status=1, before=ignore_the_window)
    lines = faulty.stdout.splitlines()
    assert any(line.startswith("actor log-probs") and "FAIL" in line for line in lines)


def test_a_copy_with_fewer_layers():
    assert "2 of 4 layers" in megarl("verify", "tiny", "--layers=2").stdout
    assert layers_that_fit(QWEN_1_5B, 72 * 2**30) >= 28
    assert 1 <= layers_that_fit(replace(QWEN_1_5B, hidden=5120, ffn=27648), 72 * 2**30) <= 4
