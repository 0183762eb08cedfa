"""`translate`, `verl` and `areal`, on small commands and on five that users really run."""

import json
import os
import shlex
from functools import partial, reduce

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from megarl.cluster.ray_connect import QUIET, quiet_home
from megarl.config import load
from megarl.config.dialects import translate_file
from megarl.config.dialects.script import read_script
from tests.support.processes import megarl, python, read_jsonl

EIGHT_GPUS = {"CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7"}
SMALL = shlex.split("""
    actor_rollout_ref.model.path=builtin:tiny data.train_files=builtin:parity/train
    data.train_batch_size=4 data.max_response_length=4 algorithm.adv_estimator=grpo
    actor_rollout_ref.rollout.n=2 trainer.logger=console trainer.total_training_steps=1
""")
KL_LOSS = {"coef": 0.001, "estimator": "k3", "placement": "loss"}
REAL = {
    "deepscaler.sh": ({}, 8, [], {
        "model.path": "deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B", "algorithm.name": "grpo",
        "rollout.prompts_per_step": 128, "rollout.samples_per_prompt": 8,
        "algorithm.prompts_per_update": 64, "algorithm.entropy_coef": 0.001,
        "algorithm.kl": KL_LOSS, "eval.samples_per_prompt": 8, "eval.temperature": 0.6,
        "run.save_every": 20, "run.keep_checkpoints": None}),
    "code_r1.sh": (EIGHT_GPUS, 8, ["trains a critic", "gradient to 1/16"], {
        "algorithm.name": "ppo", "rollout.prompts_per_step": 8, "rollout.samples_per_prompt": 16,
        "algorithm.prompts_per_update": None, "critic.prompts_per_update": 8, "rollout.tp": 2,
        "algorithm.kl": KL_LOSS, "algorithm.entropy_coef": 0.001, "algorithm.dual_clip": None}),
    "large_groups.txt": ({"MODEL_PATH": "m"}, 8, ["grpo may be", "1/64", "No prompt file"], {
        "algorithm.name": "ppo", "rollout.prompts_per_step": 4, "rollout.samples_per_prompt": 64,
        "algorithm.prompts_per_update": None, "critic.prompts_per_update": 4}),
    "one_step_off.txt": ({}, 2, ["groups of one"], {
        "algorithm.advantage": "reward", "rollout.prompts_per_step": 16, "algorithm.kl.coef": 0,
        "algorithm.prompts_per_update": 2, "rollout.gpus": 2, "rollout.max_staleness": 1,
        "algorithm.importance.level": "none"}),
    "areal.txt": ({}, 2, ["given twice: 4, then 8", "does nothing without"], {
        "rollout.prompts_per_step": 16, "algorithm.prompts_per_update": 4, "rollout.gpus": 2,
        "rollout.max_staleness": 8, "algorithm.advantage": "reward", "optimizer.lr": 2e-5,
        "reward": {"scale": 10, "shift": -5}, "data.template": "none",
        "rollout.samples_in_flight": 32,
        "algorithm.importance": {"level": "token", "cap": None, "above_cap": "drop"}}),
}  # fmt: skip


@pytest.fixture
def commands(shared_data):
    if not (folder := shared_data.parent / "commands").is_dir():
        pytest.skip("needs the users' commands")
    return folder


def set_environment(values):
    for name in ("MODEL_PATH", "EXPERIMENT_NAME", "GPUS_PER_NODE"):  # the scripts read these
        os.environ.pop(name, None)
    os.environ.update(values)


def write_prompts(path, count, source, truth):
    row = {"data_source": source, "reward_model": {"style": "rule", "ground_truth": truth}}
    rows = [row | {"prompt": [{"role": "user", "content": str(i)}]} for i in range(count)]
    pq.write_table(pa.Table.from_pylist(rows), path)


@pytest.mark.parametrize("name", REAL)
def test_a_real_command_translates_to_what_really_happens(name, commands):
    environment, trainers, traps, expected = REAL[name]
    before = partial(set_environment, environment)
    result = json.loads(megarl("translate", commands / name, "--json", before=before).stdout)
    assert {key["verdict"] for key in result["keys"]} == {"mapped", "ignored"}
    assert all(key["note"] for key in result["keys"])
    assert {key: reduce(dict.get, key.split("."), result["config"]) for key in expected} == expected
    assert result["gpus"]["trainers"] == trainers
    assert [trap for trap in traps if trap not in "".join(result["traps"])] == []


def test_a_count_that_needs_nvidia_smi_is_asked_for(commands):
    done = python("-m", "megarl", "translate", commands / "code_r1.sh", CUDA_VISIBLE_DEVICES="")
    assert (done.returncode, done.stdout) == (2, "")
    assert "GPUS_PER_NODE, for actor_rollout_ref.actor.ppo_mini_batch_size" in done.stderr


@pytest.mark.parametrize(
    ("name", "source", "truth", "responses"),
    [
        ("deepscaler.sh", "", "4", 1024),
        ("code_r1.sh", "code", json.dumps({"functional": "assert f() == 4"}), 128),
        ("large_groups.txt", "openai/gsm8k", "4", 256),
    ],
)
def test_a_synchronous_command_trains_once_made_small(
    name, source, truth, responses, commands, tmp_path
):
    """The file holds one batch, and the only other change is that one epoch is enough."""
    prompts = REAL[name][3]["rollout.prompts_per_step"]
    write_prompts(tmp_path / "train.parquet", prompts, source, truth)
    write_prompts(tmp_path / "val.parquet", 2, source, truth)
    script = read_script((commands / name).read_text(), {"GPUS_PER_NODE": "1"})
    small = {
        "actor_rollout_ref.model.path": "builtin:tiny",
        "critic.model.path": "builtin:tiny",
        "data.train_files": tmp_path / "train.parquet",
        "data.val_files": tmp_path / "val.parquet",
        "trainer.default_local_dir": tmp_path / "run",
        "trainer.n_gpus_per_node": 1,
        "data.max_prompt_length": 16,
        "data.max_response_length": 4,
        "trainer.total_epochs": 1,
    }
    extra = [f"{key}={value}" for key, value in small.items()]
    before = partial(set_environment, {"WANDB_MODE": "disabled"})
    done = megarl("verl", *script.arguments, *extra, "run.keep_samples=true", before=before)
    assert " 0 refused" in done.stdout
    (step,) = [m for m in read_jsonl(tmp_path / "run/metrics.jsonl") if m["step"] == 1]
    assert step["actor/grad_norm"] > 0 and "actor/kl_loss" in step
    assert ("critic/vf_loss" in step) == (name != "deepscaler.sh")
    assert len(read_jsonl(tmp_path / "run/samples/step_1.jsonl")) == responses


def made_small(name, folder, prompts):
    """The keys that change the model, the files, the GPU counts and the lengths."""
    if name == "areal.txt":
        rows = (
            {"query_id": str(i), "prompt": str(i), "task": "math", "solutions": ["\\boxed{4}"]}
            for i in range(prompts)
        )
        (folder / "train.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        return f"""actor.path=builtin:tiny dataset.path={folder}/train.jsonl
            cluster.fileroot={folder} n_gpus_per_node=2 allocation_mode=vllm.d1p1m1+d1p1m1
            dataset.max_prompt_len=16 ppo.gen.max_new_tokens=8""".split()
    write_prompts(folder / "train.parquet", prompts, "openai/gsm8k", "4")
    return f"""actor_rollout_ref.model.path=builtin:tiny data.train_files={folder}/train.parquet
        data.val_files={folder}/train.parquet trainer.default_local_dir={folder}/run
        trainer.n_gpus_per_node=2 actor_rollout_ref.rollout.n_gpus=1
        data.max_prompt_length=16 data.max_response_length=8""".split()


@pytest.mark.parametrize(("name", "bound"), [("one_step_off.txt", 1), ("areal.txt", 8)])
@pytest.mark.slow
def test_an_asynchronous_command_trains_once_made_small(name, bound, commands, tmp_path):
    script = read_script((commands / name).read_text(), {})
    keys = [*script.arguments, *made_small(name, tmp_path, 64), "run.keep_samples=true"]
    before = partial(set_environment, QUIET | quiet_home(tmp_path) | {"WANDB_MODE": "disabled"})
    done = megarl(script.dialect, *keys, before=before)
    assert " 0 refused" in done.stdout and "rank(s) will train" not in done.stderr
    (run,) = (path.parent for path in tmp_path.glob("*/metrics.jsonl"))
    steps = [m for m in read_jsonl(run / "metrics.jsonl") if m["step"]]
    assert {"rollout_corr/rollout_is_mean" in m for m in steps} == {name == "areal.txt"}
    samples = [read_jsonl(run / f"samples/step_{n}.jsonl") for n in (1, 2, 3, 4)]
    assert sorted(s["group"] for step in samples for s in step) == list(range(64))
    lags = [n - min(s["versions"]) for n, step in enumerate(samples) for s in step]
    assert 0 < max(lags) <= bound


def test_the_printed_recipe_loads_and_text_stays_text(tmp_path):
    name = "trainer.experiment_name='\"a\x1b[2J\nmemory: 1\u2028b\"'"
    (tmp_path / "keys").write_text("\n".join([*SMALL, name, "trainer.project_name=1e3"]))
    done = megarl("translate", tmp_path / "keys", "data.train_batch_size=2")
    assert "\x1b" not in done.stdout + done.stderr
    (tmp_path / "recipe.yaml").write_text(done.stdout)
    config = load.load_config(str(tmp_path / "recipe.yaml"))
    assert config == translate_file(tmp_path / "keys", {}, ["data.train_batch_size=2"]).config()
    assert config.rollout.prompts_per_step == 2


def test_a_refused_key_fails_the_translation_and_stops_the_run(tmp_path):
    keys = [*SMALL, "actor_rollout_ref.rollout.ignore_eos=True", f"run.dir={tmp_path}/run"]
    (tmp_path / "keys").write_text("\n".join(keys))
    result = json.loads(megarl("translate", tmp_path / "keys", "--json", status=1).stdout)
    assert result["keys"][-2]["verdict"] == "refused"
    assert "ignore_eos: megarl has no generation" in megarl("verl", *keys, status=2).stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("sizes", "command"),
    [
        ("", "megarl train keys.yaml --nproc 8"),
        ("rollout.nnodes=1", "megarl train keys.yaml --nproc 8 --ray auto"),
        ("trainer.nnodes=4", "torchrun --nnodes 4 --nproc-per-node 8 --node-rank $NODE_RANK"),
    ],
)
def test_it_shows_the_command_for_the_scripts_gpus(sizes, command, tmp_path):
    (tmp_path / "keys").write_text("\n".join([*SMALL, sizes]))
    assert command in megarl("translate", tmp_path / "keys").stdout.splitlines()[1]


def test_a_command_without_a_layout_is_sent_to_the_planner(tmp_path):
    (tmp_path / "keys").write_text("\n".join([*SMALL, "trainer.nnodes=2"]))
    assert f"plan {tmp_path}/keys --gpus 16" in megarl("translate", tmp_path / "keys").stdout
    assert "megarl plan" not in megarl("translate", tmp_path / "keys", "parallel.tp=2").stdout


def test_an_unsupported_model_is_refused_if_its_config_is_at_hand(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    (tmp_path / "keys").write_text(
        "\n".join([*SMALL[1:], f"actor_rollout_ref.model.path={tmp_path}"])
    )
    done = megarl("translate", tmp_path / "keys", status=1)
    assert "refused: actor_rollout_ref.model.path: " in done.stderr and "qwen2" in done.stderr


def test_translating_never_imports_torch(tmp_path):
    (tmp_path / "keys").write_text("\n".join(SMALL))
    done = python("-X", "importtime", "-m", "megarl", "translate", tmp_path / "keys")
    assert done.returncode == 0 and "dialects" in done.stderr and " torch" not in done.stderr


@pytest.mark.slow
def test_the_commands_gpus_become_local_ranks(tmp_path):
    done = python(
        "-m", "megarl", "verl", *SMALL, "trainer.n_gpus_per_node=2", f"run.dir={tmp_path}"
    )
    assert done.returncode == 0, done.stderr
    assert "DP2" in done.stdout and done.stdout.count("verl keys") == 1


def test_several_nodes_need_a_launcher():
    done = python("-m", "megarl", "verl", *SMALL, "trainer.nnodes=2")
    assert done.returncode == 2 and "torchrun --nnodes 2" in done.stderr and "--ray" in done.stderr
    split = python("-m", "megarl", "verl", *SMALL, "trainer.nnodes=2", "rollout.nnodes=1")
    assert split.returncode == 2 and "--nproc and a smaller rollout.gpus" in split.stderr


def test_areal_trains_on_a_launchers_ranks_and_says_that_they_differ(tmp_path):
    keys = "actor.path=builtin:tiny dataset.path=builtin:parity/train dataset.train_bs_n_seqs=8"
    keys += " group_size=4 ppo.gen.max_new_tokens=4 max_head_offpolicyness=0 run.steps=1"
    done = megarl("areal", *keys.split(), f"run.dir={tmp_path}")
    assert "has 8 trainer GPU(s), but 1 rank(s) will train" in done.stderr
    assert read_jsonl(tmp_path / "metrics.jsonl")[-1]["actor/grad_norm"] > 0
