"""A stop that megarl chooses saves the last finished step first, and says how to go on."""

import shutil
from pathlib import Path

import pytest

from megarl.locations import model_folder
from tests.support.faults import at
from tests.support.processes import megarl, read_jsonl
from tests.support.runs import saved, train, write_inputs, write_reward
from tools.check_resume import outcome

NAN_LOSS = """
import itertools
calls = itertools.count(1)
def loss(logprobs, advantages):
    return -advantages * logprobs * (1 if next(calls) < {first_bad} else float("nan"))
"""


@pytest.fixture(autouse=True)
def _inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_inputs()


def assert_stopped_after(step, done, cause):
    assert saved() == [f"step_{step}"]
    assert cause in done.stderr
    assert f"To go on, run the same command with run.dir={Path('run').resolve()}" in done.stderr


def test_failing_rewards_lose_no_step():
    write_reward("return len(solution_str) % 2")
    train("run.dir=whole", "run.keep_samples=true")
    write_reward("return len(solution_str) % 2 if step < 4 else 1 / 0")
    assert_stopped_after(3, train("run.keep_samples=true", status=1), "ZeroDivisionError")
    write_reward("return len(solution_str) % 2")
    train("run.keep_samples=true")
    assert outcome(Path("run")) == outcome(Path("whole"))


def _raise():
    raise LookupError("a bug in a user's function")


@pytest.mark.parametrize("rank", [0, 1])
def test_an_error_on_one_rank_saves_on_all(rank):
    done = train(ranks=2, before=at("step 3 adv", _raise, rank=rank), status=1)
    assert_stopped_after(2, done, "a bug in a user's function")


def test_a_failure_in_the_last_validation_keeps_the_last_weights():
    write_reward("return 1 / 0 if validating else score")
    assert_stopped_after(4, train("data.val=val.jsonl", status=1), "rewards failed")
    write_reward("return 1 if validating else score")
    train("data.val=val.jsonl")
    last = read_jsonl("run/metrics.jsonl")[-1]
    assert (last["step"], last["val-core/held_out/reward/mean@1"]) == (4, 1)
    assert "actor/grad_norm" in last


def test_dynamic_sampling_out_of_rounds_loses_no_step():
    write_reward("return call if step < 2 else 0")
    done = train("algorithm.dynamic_sampling={metric: score, max_rounds: 2}", status=1)
    assert_stopped_after(1, done, "too easy or too hard")


@pytest.mark.parametrize(("first_bad", "step"), [(5, 2), (6, 3)], ids=["first", "second"])
def test_a_gradient_that_is_not_finite_loses_no_step(first_bad, step):
    """Each step has two updates. After a good first one, the step counts as finished."""
    write_reward("return call")
    Path("loss.py").write_text(NAN_LOSS.format(first_bad=first_bad))
    settings = [
        "algorithm={loss: loss.py:loss, prompts_per_update: 1}",
        "run.max_skipped_updates=1",
    ]
    assert_stopped_after(step, train(*settings, status=1), "has not been finite")


def test_a_checkpoint_exports_though_the_model_has_moved():
    shutil.copytree(model_folder("builtin:tiny"), "model")
    train("model.path=model", before=at("step 2 gen", shutil.rmtree, "model"))
    megarl("export", "run", "out")
    assert {"config.json", "tokenizer.model"} <= {path.name for path in Path("out").iterdir()}
