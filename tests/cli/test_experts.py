"""Whole runs of `builtin:tiny-moe`."""

import pytest
from safetensors.numpy import load_file, save_file

from megarl.config.load import load_config
from megarl.errors import InputError
from megarl.preparation import prepare
from tests.support.processes import megarl, read_jsonl
from tests.training.test_offload import fail_on_the_last_rank

pytestmark = pytest.mark.usefixtures("world")
MODEL = "model.path=builtin:tiny-moe"
PPO = [
    "run.steps=2",
    "data.val=[]",
    "algorithm.name=ppo",
    "algorithm.kl.coef=0.1",
    "algorithm.balance_coef=0.01",
    "algorithm.prompts_per_update=10",
    "critic.prompts_per_update=7",
    "memory.tokens_per_microbatch=64",
]
MATHS = ["actor/loss", "actor/grad_norm", "critic/grad_norm", "experts/balance_loss"]


def train(folder, *settings, **options):
    megarl("train", "tiny", MODEL, f"run.dir={folder}", *settings, **options)
    return read_jsonl(folder / "metrics.jsonl")


def test_it_learns_on_the_engines_routes(tmp_path):
    first, *steps = train(tmp_path)
    assert first["val-core/parity/acc/mean@1"] < 0.6
    assert steps[-1]["val-core/parity/acc/mean@1"] > 0.95
    assert {step["experts/replayed_ratio"] for step in steps} == {1}
    assert max(step["experts/rerouted_ratio"] for step in steps) < 0.01
    assert max(step["training/rollout_logprob_gap"] for step in steps) < 1e-4


@pytest.mark.parametrize("replay", ["engine", pytest.param("trainer", marks=pytest.mark.slow)])
def test_ppo_with_expert_parallelism_is_the_same_run(tmp_path, replay):
    settings = [*PPO, f"algorithm.routing_replay={replay}"]
    alone = train(tmp_path / "alone", *settings)
    shared = train(tmp_path / "shared", *settings, "parallel.ep=2", ranks=2)
    for tag in [*MATHS, "experts/load_imbalance", "experts/rerouted_ratio"]:
        assert [step[tag] for step in shared] == pytest.approx([s[tag] for s in alone], rel=2e-3)
    assert alone[0]["experts/rerouted_ratio"] > 0  # in its second update


def test_the_reference_follows_the_given_routes_and_the_critic_does_not(tmp_path):
    """In float32 the engine's routes are the trainer's own, so the kept ones are changed."""
    settings = ["run.steps=1", "data.val=[]", "algorithm.name=ppo", "algorithm.kl.coef=0.1"]
    settings += ["rollout.prompts_per_step=2", "algorithm.kl.placement=loss"]
    (kept,) = train(tmp_path / "kept", *settings, "run.keep_samples=true")
    path = tmp_path / "kept/samples/step_1.routes.safetensors"
    save_file({line: (routes + 1) % 8 for line, routes in load_file(path).items()}, path)
    (moved,) = train(tmp_path / "moved", *settings, f"rollout.replay={tmp_path / 'kept'}")
    assert moved["experts/rerouted_ratio"] > 0.5
    assert moved["training/rollout_logprob_gap"] > 1e-3
    assert moved["actor/kl_loss"] < 1e-8
    assert moved["critic/grad_norm"] == pytest.approx(kept["critic/grad_norm"], rel=1e-5)


def test_a_rank_that_runs_out_of_memory_ends_the_run_and_leaves_none_waiting(tmp_path):
    settings = [MODEL, f"run.dir={tmp_path}", "data.val=[]", "parallel.ep=2"]
    done = megarl("train", "tiny", *settings, ranks=2, status=1, before=fail_on_the_last_rank)
    assert "rank 1 ran out of GPU memory in the update phase" in done.stderr
    assert "repeats the update" not in done.stderr


@pytest.mark.parametrize(
    "setting",
    ["routing_replay=engine", "balance_coef=0.1", "router_z_coef=0.1", "freeze_router=true"],
)
def test_a_dense_model_refuses_the_settings_of_experts(tmp_path, setting):
    config = load_config("tiny", [f"run.dir={tmp_path}", f"algorithm.{setting}"])
    with pytest.raises(InputError, match=f"algorithm.{setting.split('=')[0]} is for experts"):
        prepare(config, 1)
