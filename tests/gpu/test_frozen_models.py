"""A teacher and a reward model beside vLLM."""

import pytest

from tests.support.classifiers import plain_logits, write_classifier
from tests.support.processes import megarl, read_jsonl

ADD = "data={train: [builtin:add/train], val: [builtin:add/val]}"
EAGER = "rollout.vllm.enforce_eager=true"
LEAN = ["memory.offload=all", "memory.engine_sleep=true", EAGER]


@pytest.fixture(autouse=True)
def _with_vllm(tmp_path, monkeypatch):
    pytest.importorskip("vllm")
    monkeypatch.chdir(tmp_path)


@pytest.mark.usefixtures("smollm2")
@pytest.mark.parametrize("loss", ["reverse_kl", "forward_kl"])
def test_a_teachers_kl_and_gradient_are_those_of_transformers(loss):
    megarl("verify", "distill_smollm2", ADD, EAGER, f"teacher.loss={loss}", "--layers=4")


@pytest.mark.usefixtures("smollm2")
def test_the_held_out_kl_falls_by_a_third_with_everything_offloaded():
    short = ["run={dir: run, steps: 20, eval_every: 10}", "rollout.max_response_tokens=32"]
    small = ["rollout.prompts_per_step=32", "optimizer.lr=1e-4"]  # the recipe's rate is for 128
    megarl("train", "distill_smollm2", ADD, *short, *LEAN, *small)
    before, *steps = read_jsonl("run/metrics.jsonl")
    assert steps[-1]["val/teacher_kl"] < before["val/teacher_kl"] * 2 / 3
    # The engine has the actor's weights again after it has lent its GPU to a validation.
    assert all(step["training/rollout_logprob_gap"] < 0.05 for step in steps)


@pytest.mark.parametrize("memory", [LEAN, [EAGER]], ids=["offloaded", "resident"])
def test_a_reward_model_scores_as_transformers_does(tmp_path, memory):
    folder = write_classifier(tmp_path / "classifier")
    run = "run={dir: run, steps: 2, keep_samples: true}"
    megarl("train", "tiny", run, f"reward.model.path={folder}", *memory)
    samples = read_jsonl("run/samples/step_2.jsonl")
    pairs = [(sample["prompt"].removeprefix("<s>"), sample["response"]) for sample in samples]
    expected = plain_logits(folder, pairs)[:, 0].numpy()
    assert abs(expected - [sample["reward"] for sample in samples]).mean() < 0.2 * expected.std()
