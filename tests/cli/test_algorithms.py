"""The algorithms, length stages and evaluation, from the command line."""

import json
import sys

import pytest
import torch

from megarl.locations import model_folder
from tests.support.models import plain_model
from tests.support.processes import megarl, read_jsonl

pytestmark = pytest.mark.usefixtures("world")
MATHS = ["critic/score/mean", "actor/loss", "actor/grad_norm"]
LEARNERS = {  # GRPO has a whole run of its own
    "ppo": ["critic.optimizer.lr=3e-3", "critic.warmup_steps=1", "algorithm.lam=0.95"],
    "dr_grpo": ["algorithm.entropy_coef=0.03"],
    "rloo": ["algorithm.entropy_coef=0.03"],
    "reinforce_pp": ["algorithm.kl={coef: 0.001, placement: reward, estimator: k1}"],
    "reinforce_pp_baseline": ["algorithm.importance.level=token"],
    "dapo": ["reward.overlong_tokens=2", "reward.overlong_penalty=0.1", "run.steps=14"],
    "gspo": ["algorithm.prompts_per_update=8"],
    "cispo": ["algorithm.epochs=2"],
}


def train(folder, *settings, **options):
    done = megarl("train", "tiny", f"run.dir={folder}", "data.val=[]", *settings, **options)
    path = folder / "metrics.jsonl"
    return path.exists() and read_jsonl(path), done.stdout + done.stderr


def series(steps, *tags):
    return [step.get(tag, 0) for step in steps for tag in tags]


@pytest.mark.parametrize("name", LEARNERS)
@pytest.mark.slow
def test_each_algorithm_learns(tmp_path, name):
    settings = ["data.val=builtin:parity/val", "eval.before_training=false", "run.steps=24"]
    settings += ["optimizer.min_lr_ratio=0.4"]  # the first 24 steps of the recipe's 40
    steps, _ = train(
        tmp_path, f"algorithm.name={name}", "run.eval_every=null", *settings, *LEARNERS[name]
    )
    assert steps[0]["reward/acc/mean"] < 0.1
    assert steps[-1]["val-core/parity/acc/mean@1"] > 0.9  # one word for every number gets half


def test_remax_subtracts_the_reward_of_a_greedy_response_that_it_does_not_train_on(tmp_path):
    (tmp_path / "first.py").write_text("def score(response_ids):\n    return response_ids[0]\n")
    settings = ["algorithm.name=remax", "run.steps=1", f"reward.function={tmp_path}/first.py:score"]
    (step,), _ = train(tmp_path / "a", *settings, "run.keep_samples=true")
    samples = read_jsonl(tmp_path / "a/samples/step_1.jsonl")
    assert len(samples) == 16 * 8

    model = plain_model(model_folder("builtin:tiny", weights=True))
    total = 0
    for sample in samples:
        greedy = model(torch.tensor([sample["prompt_ids"]])).logits[0, -1].argmax().item()
        total += (sample["response_ids"][0] - greedy) * len(sample["response_ids"])
    tokens = sum(len(sample["response_ids"]) for sample in samples)
    assert step["critic/advantages/mean"] == pytest.approx(total / tokens)

    (again,), _ = train(tmp_path / "b", *settings, f"rollout.replay={tmp_path}/a")
    assert again["critic/advantages/mean"] == pytest.approx(total / tokens)


RANKED_GAME = """
class Game:
    def reset(self, row): ...

    def step(self, text):
        return "", 0.0, True

def place(completions):
    return list(range(len(completions)))
"""


def test_remax_ranks_its_greedy_episode_with_the_group_and_does_not_count_it(tmp_path):
    own = tmp_path / "own.py"
    own.write_text(RANKED_GAME)
    settings = ["algorithm.name=remax", "run={steps: 1, keep_samples: true}", "data.val=[]"]
    settings += [f"rollout.environment={own}:Game", f"reward.function={own}:place"]
    (step,), _ = train(tmp_path / "a", *settings, "rollout.prompts_per_step=2")
    samples = read_jsonl(tmp_path / "a/samples/step_1.jsonl")
    assert [sample["reward"] for sample in samples] == [*range(1, 9)] * 2
    assert step["episodes/turns"] == len(samples)


def test_ppo_waits_for_its_critic_and_repeats_in_another_layout(tmp_path):
    settings = ["algorithm.name=ppo", "run.steps=3", "critic.warmup_steps=1", "algorithm.epochs=2"]
    settings += ["critic.prompts_per_update=5", "critic.optimizer.lr=1e-3", "optimizer.eps=1e-5"]
    settings += ["algorithm.kl={coef: 0.1, placement: reward, target: 1e-9, horizon: 256}"]
    steps, _ = train(tmp_path / "a", *settings, "run.keep_samples=true")
    assert series(steps, "actor/lr") == [0, 3e-3, 1.5e-3]
    assert series(steps, "critic/lr") == [1e-3] * 3
    assert steps[0]["critic/values/max"] == 0 < steps[1]["critic/values/max"]
    # The KL is 0 until the actor has moved, and 128 responses are half the horizon.
    assert series(steps, "actor/reward_kl_penalty_coeff") == pytest.approx([0.1, 0.1, 0.09])
    assert steps[2]["critic/rewards/mean"] < steps[2]["critic/score/mean"]

    layout = ["parallel.pp=2", f"rollout.replay={tmp_path}/a"]
    again, _ = train(tmp_path / "b", *settings, *layout, ranks=4)
    tags = [*MATHS, "critic/vf_loss", "critic/grad_norm", "critic/returns/mean"]
    assert series(again, *tags) == pytest.approx(series(steps, *tags), rel=5e-3, abs=1e-6)


def test_a_run_crosses_a_length_stage(tmp_path):
    later = "tokens: 6, from_step: 3, samples_per_prompt: 3, reset_reference: true"
    settings = [f"rollout.max_response_tokens=[{{tokens: 2}}, {{{later}, reset_optimizer: true}}]"]
    steps, text = train(
        tmp_path, *settings, "run.steps=4", "algorithm.kl.coef=0.1", "run.keep_samples=true"
    )
    assert (
        series(steps, "response_length/max")
        == series(steps, "response_length/limit")
        == [2, 2, 6, 6]
    )
    assert [len(read_jsonl(tmp_path / f"samples/step_{n}.jsonl")) for n in (2, 3)] == [128, 48]
    assert [kl > 0 for kl in series(steps, "actor/kl_loss")] == [False, True, False, True]
    assert "step 3 begins a stage: 3 samples of up to 6 tokens" in text


def test_dynamic_sampling_trains_on_unequal_groups_until_the_prompts_end(tmp_path):
    rows = [{"prompt": str(n), "answer": int(n % 3 == 0)} for n in range(20)]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "r.py").write_text(
        "import random\ndef f(ground_truth, **_): return int(ground_truth) * random.random()"
    )
    settings = [f"data.train={tmp_path}/a.jsonl", f"reward.function={tmp_path}/r.py:f"]
    settings += ["algorithm.name=dapo", "run.steps=null", "data.shuffle=false"]
    settings += ["rollout.prompts_per_step=2", "algorithm.dynamic_sampling.prompts_per_round=7"]
    steps, _ = train(tmp_path, *settings, "run.keep_samples=true", ranks=2)
    files = [read_jsonl(tmp_path / f"samples/step_{step['step']}.jsonl") for step in steps]
    assert [sorted({s["group"] for s in file}) for file in files] == [[0, 3], [9, 12], [15, 18]]
    assert series(steps, "train/informative_ratio") == pytest.approx([3 / 7, 2 / 7, 2 / 6])

    strict = ["rollout.prompts_per_step=4", "algorithm.dynamic_sampling.max_rounds=1"]
    strict += ["run.resume=false"]
    assert "only 3 of 4 groups differ" in train(tmp_path, *settings, *strict, status=1)[1]


OWN = """
import numpy as np

def leave_one_out(rewards, groups):
    others = [np.delete(np.where(groups == g, rewards, np.nan), i) for i, g in enumerate(groups)]
    return rewards - np.nanmean(others, 1)

def plain(logprobs, old_logprobs, advantages, scale=1):
    return -scale * advantages * (logprobs - old_logprobs).exp()

def to_go(token_rewards, whiten, **_):
    return whiten([r[::-1].cumsum()[::-1] for r in token_rewards])

def summed(logprobs): return logprobs.sum()
def greedy(logits): ...
"""


def test_a_users_own_advantage_and_loss(tmp_path):
    (own := tmp_path / "own.py").write_text(OWN)

    def maths(*settings):
        return series(train(tmp_path, "run.steps=1", *settings)[0], *MATHS)

    ours = maths(f"algorithm.advantage={own}:leave_one_out", f"algorithm.loss={own}:plain")
    assert ours == pytest.approx(maths("algorithm.name=rloo"), rel=1e-4)
    assert maths(f"algorithm.advantage={own}:to_go") == maths("algorithm.name=reinforce_pp")
    assert "for each token" in train(tmp_path, f"algorithm.loss={own}:summed", status=1)[1]
    assert "takes logits, but" in train(tmp_path, f"algorithm.loss={own}:greedy", status=2)[1]
    assert "Did you mean rloo?" in train(tmp_path, "algorithm.advantage=rlo", status=2)[1]


def test_failed_rewards_are_counted_and_the_run_goes_on(tmp_path):
    (tmp_path / "r.py").write_text(
        "import itertools\ncalls = itertools.count(1)\n"
        "def f(**_): return {1: lambda: 1 / 0, 2: lambda: float('nan')}.get(next(calls), int)()"
    )
    settings = [f"reward.function={tmp_path}/r.py:f", "reward.workers=1", "run.wandb_project=x"]
    steps, text = train(tmp_path, "run.steps=2", *settings, before=without_wandb)
    assert series(steps, "reward/failed/error", "reward/failed/nan") == [1, 1, 0, 0]
    assert "ZeroDivisionError" in text
    assert "wandb is not installed" in text


def without_wandb():
    sys.modules["wandb"] = None


def test_eval_gives_what_validation_gives(tmp_path):
    settings = ["eval={samples_per_prompt: 4, temperature: 1.0, max_response_tokens: 3}"]
    steps, _ = train(tmp_path, *settings, "data.val=builtin:parity/val", "run.steps=1")
    alone = json.loads(megarl("eval", "tiny", *settings, "--json", ranks=2).stdout)
    assert alone == {tag: value for tag, value in steps[0].items() if tag != "step"}
    assert 2 < alone["val-aux/parity/response_length/mean@4"] <= 3
    assert alone["val-core/parity/acc/pass@4"] > alone["val-core/parity/acc/mean@4"]


def test_a_stage_goes_by_all_that_dynamic_sampling_generated(tmp_path):
    """A group that is all cut has equal rewards, and is discarded."""
    (tmp_path / "r.py").write_text("def f(solution_str, **_): return not solution_str")
    settings = [f"reward.function={tmp_path}/r.py:f", "algorithm.name=dapo", "run.steps=9"]
    settings += ["rollout.samples_per_prompt=2", "rollout.prompts_per_step=4", "optimizer.lr=0"]
    settings += ["algorithm.dynamic_sampling={prompts_per_round: 64}"]
    stages = "[{tokens: 1}, {tokens: 2, when_clipped: 0.8, patience: 2}]"
    steps, _ = train(tmp_path, *settings, f"rollout.max_response_tokens={stages}")
    assert steps[0]["response_length/clip_ratio"] < 0.8 < steps[0]["train/unfiltered_clip_ratio"]
    assert steps[-1]["response_length/limit"] == 2


def test_the_gap_is_measured_with_the_engines_logprobs_and_a_kl_in_the_reward(tmp_path):
    settings = ["algorithm.old_logprobs=engine", "algorithm.kl={coef: 0.1, placement: reward}"]
    _, text = train(tmp_path, *settings, "run.steps=2", "rollout.sync_weights=false")
    assert "warning: the log-prob gap" in text


def test_a_critic_with_other_tokens_is_refused(tmp_path, smollm2):
    text = train(tmp_path, "algorithm.name=ppo", f"critic.path={smollm2}", status=2)[1]
    assert "critic.path has another tokenizer" in text
