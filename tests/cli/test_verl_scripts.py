"""verl's own example scripts: what bash reads in them, their verdicts, and their training."""

import os
import subprocess

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from megarl.config.dialects import translate_file
from megarl.config.dialects.script import read_script
from megarl.config.dialects.words import known_text
from tests.support.images import picture, write_seeing
from tests.support.processes import megarl, read_jsonl

# Every program is missing from the PATH, so bash calls this in its place.
STAND_IN = """
command_not_found_handle() {
    case "$*" in
        tee*) while read -r; do :; done ;;  # or the trainer's trace would meet a closed pipe
        *torch_npu*) return 1 ;;
        dirname*) echo "${2%/*}" ;;
        *verl.trainer.*)
            while [[ $1 != verl.trainer.* ]]; do shift; done
            printf '%s\\0' "${@:2}" >"$HOME/arguments" ;;
    esac
}
ulimit() { :; }
"""
LACKING = {"grpo-minicpm_o_2_6_fsdp": "dataset", "mtp-mimo_7b_mtp_megatron": "MTP"}
REWARD = """
def compute_score(solution_str, extra_info):
    odd = sum(map(ord, solution_str)) % 2
    return {"score": 1 + odd, "accuracy_reward": odd, "format_reward": len(solution_str)}
"""
ACTOR = "actor_rollout_ref.actor."
SMALL = f"""
    data.train_batch_size=4 {ACTOR}ppo_mini_batch_size=2 data.max_prompt_length=64
    data.max_response_length=4 trainer.total_training_steps=2 trainer.nnodes=1
    trainer.n_gpus_per_node=1 actor_rollout_ref.rollout.tensor_model_parallel_size=1
    parallel.tp=1 parallel.pp=1 parallel.cp=1 parallel.ep=1
    actor_rollout_ref.model.path=builtin:tiny
"""
LOSS = f"{ACTOR}policy_loss.loss_mode"
# A script, what it needs beside the sizes, and what its run then says, logs or is set to.
KINDS = {
    "dense": ("grpo-qwen3_8b_fsdp", "", "actor/kl_loss"),
    "experts": (
        "router_replay-qwen3_5_35b_a3b_veomni",
        "actor_rollout_ref.model.path=builtin:tiny-moe",
        "experts/rerouted_ratio",
    ),
    "LoRA": ("tuning-lora-qwen3_8b_fsdp", "", "rank: 64"),
    "teacher": (
        "on_policy_distillation-qwen3_8b_fsdp",
        "distillation.teacher_models.teacher_model.model_path=builtin:tiny-moe",
        "KL to the teacher",
    ),
    "images": (
        "grpo-qwen2_5_vl_7b_megatron",
        "actor_rollout_ref.model.path={folder}/model",
        "train_tower: true",
    ),
    "CISPO": ("cispo-qwen3_8b_fsdp", "", "loss cispo"),
    "GDPO": ("gdpo-qwen3_8b_fsdp", "", "advantage gdpo"),
    "GPG": ("gpg-qwen3_8b_fsdp", "", "advantage gpg"),
    "ReMax": ("remax-qwen2.5_math_7b_sync_fsdp", "", "greedy_reward"),
    "rejection": ("rollout_correction-qwen2_5_7b_fsdp_multi_rs", "", "rollout_rs_masked_fraction"),
    # These three have no script among those at hand.
    "SAPO": ("gspo-qwen3_8b_fsdp", f"{LOSS}=sapo", "loss sapo"),
    "GMPO": ("gspo-qwen3_8b_fsdp", f"{LOSS}=geo_mean", "loss gmpo"),
    "DPPO": ("gspo-qwen3_8b_fsdp", f"{LOSS}=dppo_tv", "loss dppo_tv"),
}


@pytest.fixture
def scripts(shared_data):
    found = {path.stem: path for path in sorted((shared_data / "verl_scripts").glob("*.sh"))}
    if not found:
        pytest.skip("needs verl's example scripts")
    return found


def test_the_values_are_those_that_bash_gives(scripts, tmp_path):
    (tmp_path / "stand_in").write_text(STAND_IN)
    environment = {"HOME": str(tmp_path), "PWD": str(tmp_path), "PATH": str(tmp_path / "none")}
    for name, path in scripts.items():
        (tmp_path / "arguments").unlink(missing_ok=True)
        with_stand_in = environment | {"BASH_ENV": str(tmp_path / "stand_in")}
        subprocess.run(["/bin/bash", path], env=with_stand_in, cwd=tmp_path, capture_output=True)
        expected = (tmp_path / "arguments").read_text().split("\0")[:-1]
        found = read_script(path.read_text(), environment, str(path)).arguments
        assert len(found) == len(expected) > 20, name
        for ours, theirs in zip(found, expected, strict=True):
            has_the_date = known_text(ours) is None and "experiment_name=" in ours
            assert known_text(ours) == theirs or has_the_date, name


def test_only_what_megarl_lacks_is_refused(scripts):
    for name, path in scripts.items():
        translation = translate_file(path, {})
        assert bool(translation.refused) == (name in LACKING), name
        assert all(LACKING[name] in verdict.note for verdict in translation.refused)
        if name not in LACKING:
            assert translation.config().data.train


def without_wandb():
    os.environ["WANDB_MODE"] = "disabled"


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_script_trains_two_steps_once_made_small(kind, scripts, tmp_path):
    name, own_keys, sign = KINDS[kind]
    rows = [{"prompt": [{"role": "user", "content": str(i)}]} for i in range(8)]
    if kind == "images":
        write_seeing(tmp_path / "model", "qwen2_5_vl")
        prompt = [{"role": "user", "content": "<image>?"}]
        rows = [{"prompt": prompt, "images": [{"bytes": picture(16, 16, i)}]} for i in range(8)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    (tmp_path / "reward.py").write_text(REWARD)
    files = f"""data.train_files={tmp_path}/rows.parquet data.val_files={tmp_path}/rows.parquet
        reward.custom_reward_function.path={tmp_path}/reward.py run.dir={tmp_path}/run"""
    script = read_script(scripts[name].read_text(), {}, str(scripts[name]))
    keys = [known_text(key) for key in script.arguments if known_text(key)]
    keys += f"{SMALL} {files} {own_keys.format(folder=tmp_path)}".split()

    done = megarl("verl", *keys, before=without_wandb)
    steps = [row for row in read_jsonl(tmp_path / "run/metrics.jsonl") if row["step"]]
    assert [row["actor/grad_norm"] > 0 for row in steps] == [True, True]
    assert sign in done.stdout + str(steps) + (tmp_path / "run/config.yaml").read_text()
