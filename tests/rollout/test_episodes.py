"""Whole runs with episodes: the tiny model, real ranks and a real worker."""

import json
import signal
from pathlib import Path

import numpy as np
import pytest
import torch

from megarl.builtin.tiny_model import tiny_model
from megarl.cluster.ray_connect import QUIET, quiet_home
from megarl.data.sample_files import read_samples
from megarl.report.reading import read_run
from tests.support.models import plain_model, plain_scores
from tests.support.processes import megarl, python, read_jsonl

RECIPE = """
extends: tiny
data: {train: [rows.jsonl], val: [rows.jsonl], shuffle: false}
rollout: {agent: "own.py:agent", prompts_per_step: 4, samples_per_prompt: 3, stop: ["7"],
          max_response_tokens: 16}
reward: {function: "own.py:reward", workers: 1}
eval: {before_training: false}
run: {steps: 2, keep_samples: true}
"""
# Row 10 takes two turns, and 11 then starts a second line. 12 has its own reward. 13 crashes.
OWN = """
def user(text):
    return {"role": "user", "content": text}

async def agent(episode):
    number = episode.row["prompt"]
    if number == "13":
        raise KeyError("no such room")
    turn = await episode.chat(episode.messages)
    is_short = len(turn["content"]) < 9
    if is_short:
        await episode.chat([*episode.messages, turn, user("555")])
    if number == "11":
        await episode.chat([user("99")])
    if number == "12":
        return 10.0 + is_short * len(turn["content"])

def reward(solution_str, messages):
    assert messages[-1]["content"] == solution_str
    return len(solution_str) / 100
"""
INTERRUPTS = """
import signal, threading, time, uuid
from pathlib import Path
import psutil

class Game:
    def reset(self, row):
        self.closed = threading.Event()
        self.session = Path(f"session.{uuid.uuid4()}")
        self.session.touch()
    def step(self, text):
        psutil.Process().parent().parent().send_signal(signal.SIGTERM)  # the rank
        self.closed.wait()
    def close(self):
        time.sleep(1)
        self.session.unlink()
        self.closed.set()
"""


def write_inputs(folder):
    (folder / "recipe.yaml").write_text(RECIPE)
    (folder / "own.py").write_text(OWN)
    rows = "".join(json.dumps({"prompt": str(n)}) + "\n" for n in range(10, 14))
    (folder / "rows.jsonl").write_text(rows)


def train(run, *settings, **options):
    return megarl("train", "recipe.yaml", f"run.dir={run}", *settings, **options)


def metrics(run):
    return read_jsonl(Path(run, "metrics.jsonl"))


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """The folder of a run on one rank, and what that printed."""
    folder = tmp_path_factory.mktemp("episodes")
    write_inputs(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        return folder, train("run")


@pytest.fixture(autouse=True)
def _in_its_folder(first, monkeypatch):
    monkeypatch.chdir(first[0])


def assert_same_training(run):
    for step in (1, 2):
        ours, theirs = (read_jsonl(f"{name}/samples/step_{step}.jsonl") for name in (run, "run"))
        for a, b in zip(ours, theirs, strict=True):
            assert a["logprobs"] == pytest.approx(b["logprobs"], abs=2e-3)
            for field in ("group", "prompt_ids", "response_ids", "reward"):
                assert a[field] == b[field]
    for a, b in zip(metrics(run), metrics("run"), strict=True):
        assert a["actor/grad_norm"] == pytest.approx(b["actor/grad_norm"], rel=2e-3)


def test_every_trained_token_has_the_context_that_it_was_sampled_in():
    lines = read_samples(Path("run/samples/step_1.jsonl"), vocab=15, max_tokens=99)
    assert any(len(line.spans) == 2 for line in lines)
    model = plain_model(tiny_model(), torch.float64)
    for line in (line for line in lines if not line.left_out):
        expected = plain_scores(model, line, temperature=1)[0].detach().numpy()
        np.testing.assert_allclose(line.logprobs, expected, atol=1e-4)
    assert metrics("run")[0]["training/rollout_logprob_gap"] < 1e-4


def test_episodes_get_their_rewards_and_count_once(first):
    lines = read_jsonl("run/samples/step_1.jsonl")
    episodes = {(line["group"], line["member"]): line for line in lines}
    assert len(lines) == 15 and len(episodes) == 12  # row 11's have two lines
    failed = [episodes.pop((3, member)) for member in range(3)]
    assert all(line["left_out"] and line["ending"] == "error" for line in failed)
    for (group, _), line in episodes.items():
        last_turn = line["messages"][-1]["content"]
        assert line["reward"] >= 10 if group == 2 else line["reward"] == len(last_turn) / 100
    turns = [m["content"] for line in lines for m in line["messages"] if m["role"] == "assistant"]
    assert any("7" in turn for turn in turns) and not any("7" in turn[:-1] for turn in turns)

    step, last = metrics("run")
    rewards = [line["reward"] for line in episodes.values()]
    assert step["critic/score/mean"] == pytest.approx(np.mean(rewards))
    assert step["episodes/ended/error"] == 3 and last["val-aux/episodes/ended/error"] == 1
    assert step["num_turns/max"] == 5 and last["staleness/max"] == 0
    assert first[1].stderr.count("KeyError: 'no such room'") == 1


def test_a_replay_trains_on_the_same_episodes():
    train("replayed", "rollout.replay=run", "data.val=[]")
    assert_same_training("replayed")


def test_the_report_tells_sampled_text_from_inserted():
    (_, last) = read_run(Path("run")).with_texts
    kinds = [kind for text in last.texts for kind, _ in text.passages]
    megarl("report", "run")
    page = Path("run/report.html").read_text()
    assert kinds[:2] == ["prompt", "sampled"] and "inserted" in kinds
    assert '<pre class="sampled">' in page and '<pre class="inserted">' in page


def test_the_command_prints_episodes_and_their_errors():
    done = megarl("episodes", "recipe.yaml", "--count=4", status=1)
    assert done.stdout.count("   prompt | ") == 5 and "  sampled | " in done.stdout
    assert "    error | KeyError: 'no such room'" in done.stdout


def test_code_that_cannot_work_is_refused_before_any_weight_is_loaded():
    assert "own.py has no function or class agnet" in (
        train("refused", "rollout.agent=own.py:agnet", status=2).stderr
    )
    assert not Path("refused").exists()


@pytest.mark.slow
def test_too_many_failures_stop_the_run():
    done = train("stopped", "rollout.max_failed_share=0.2", status=1)
    assert "3 of 12 episodes failed" in done.stderr and "no such room" in done.stderr


@pytest.mark.slow
def test_a_stopped_run_has_closed_its_environments_when_it_exits():
    Path("interrupts.py").write_text(INTERRUPTS)
    settings = ["rollout.agent=null", "rollout.environment=interrupts.py:Game"]
    train("interrupted", *settings, status=128 + signal.SIGTERM)
    assert not list(Path().glob("session.*"))


@pytest.mark.slow
def test_ranks_and_engine_tp_change_nothing():
    train("ranks", "rollout.tp=2", "parallel.pp=2", ranks=4)
    assert_same_training("ranks")


@pytest.mark.slow
def test_split_placement_changes_nothing(monkeypatch, tmp_path):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    for name, value in (QUIET | quiet_home(tmp_path)).items():
        monkeypatch.setenv(name, value)
    train("split", "rollout.gpus=1")
    assert_same_training("split")


@pytest.mark.slow
def test_stale_episodes_with_experts_and_a_critic_resume_and_replay():
    settings = ["model.path=builtin:tiny-moe", "algorithm.name=ppo", "data.val=[]"]
    settings += ["rollout.max_staleness=1"]
    train("stale", *settings)
    train("stale", *settings, "run.steps=4")
    steps = metrics("stale")
    assert max(step["staleness/max"] for step in steps) == 1
    assert steps[0]["training/rollout_logprob_gap"] < 1e-4
    lines = [line for n in range(1, 5) for line in read_jsonl(f"stale/samples/step_{n}.jsonl")]
    episodes = {(line["group"], line["member"]) for line in lines}
    assert episodes == {(group, m) for group in range(16) for m in range(3)}

    done = train("stale_again", *settings, "rollout.replay=stale", "run.steps=1")
    assert "have no routes" not in done.stderr
    assert metrics("stale_again")[0]["actor/grad_norm"] == pytest.approx(
        steps[0]["actor/grad_norm"], rel=1e-4
    )


SCRIPT = """
import megarl

def make_game(prize):
    class Game:
        def reset(self, row):
            self.turns = 0
        def step(self, text):
            self.turns += 1
            return "5", prize, self.turns == 2
    return Game

scores = megarl.evaluate(
    "tiny", "eval.max_response_tokens=99", "rollout.stop=[even, odd, '0', '1', '2', '3', '4', '5']",
    "eval.temperature=1", environment=make_game(3), reward=lambda solution_str: 0.5,
    val_data=[{"prompt": "1"}],
)
print(scores["val-core/default/reward/mean@1"], scores["val-aux/num_turns/mean"])
"""


@pytest.mark.slow
def test_the_api_takes_a_closure_and_a_reward_adds_to_the_environments():
    Path("script.py").write_text(SCRIPT)
    done = python("script.py")
    assert done.stdout.split()[-2:] == ["6.5", "4.0"], done.stdout + done.stderr
