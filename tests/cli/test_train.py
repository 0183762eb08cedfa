"""`megarl train`, from the command line to the run directory."""

import gzip
import json
import os
import pty
import subprocess
import sys
from functools import partial

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from megarl.cluster.local import LOOPBACK, free_port
from tests.support.processes import environment, megarl, python, read_jsonl

pytestmark = pytest.mark.usefixtures("world")
SHORT = ["run.steps=3", "data.val=[]", "algorithm.kl.coef=0.1", "algorithm.prompts_per_update=10"]
MATHS = ["critic/score/mean", "actor/loss", "actor/grad_norm", "actor/kl_loss", "actor/entropy"]


def train(folder, *settings, recipe="tiny", **options):
    done = megarl("train", recipe, f"run.dir={folder}", *settings, **options)
    return read_jsonl(folder / "metrics.jsonl"), done.stdout + done.stderr


def maths(folder):
    return [step[tag] for step in read_jsonl(folder / "metrics.jsonl") for tag in MATHS]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    return folder, *train(folder)


@pytest.fixture(scope="module")
def short(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    train(folder, *SHORT, "run.keep_samples=true")
    return folder


def test_tiny_learns_its_task(whole):
    tag = "val-core/parity/acc/mean@1"
    scores = {step["step"]: step[tag] for step in whole[1] if tag in step}
    assert list(scores) == [0, 10, 20, 30, 40]
    assert scores[0] < 0.1
    assert scores[40] > 0.95


def test_the_console_shows_a_plain_line_a_step_and_no_noise(whole):
    _, steps, text = whole
    assert sum(" tok/s " in line for line in text.splitlines()) == 40
    assert "back end torch (no GPU), float32; attention: SDPA (torch); optimizer: torch's" in text
    assert "no reference model" in text
    assert not {"actor/kl_loss", "timing_s/ref"} & steps[1].keys()
    assert "\x1b" not in text
    assert "warning" not in text.lower()
    assert max(step["training/rollout_logprob_gap"] for step in steps[1:]) < 1e-4


def test_tensorboard_has_the_same_figures_with_histograms_and_samples(whole):
    folder, steps, _ = whole
    board = EventAccumulator(str(folder / "tensorboard")).Reload()
    assert set(board.Tags()["scalars"]) == {tag for step in steps for tag in step} - {"step"}
    rewards = [step["critic/score/mean"] for step in steps[1:]]
    assert [e.value for e in board.Scalars("critic/score/mean")] == pytest.approx(rewards)
    assert "histogram/response_length" in board.Tags()["histograms"]
    assert "[response: reward" in str(board.Tensors("samples/validation/text_summary")[0])


def test_samples_are_kept_as_sampled(short):
    samples, (first, second, _) = (
        read_jsonl(short / name) for name in ("samples/step_2.jsonl", "metrics.jsonl")
    )
    assert [s["group"] for s in samples] == [group for group in range(16, 32) for _ in range(8)]
    assert all(s["versions"] == [1, 1] for s in samples)
    assert all((s["finish"] == "stop") == (s["response_ids"][-1] == 2) for s in samples)
    assert sum(s["reward"] for s in samples) / 128 == second["critic/score/mean"]
    tokens = sum(len(s["prompt_ids"] + s["response_ids"]) for s in samples)
    assert tokens == second["perf/total_num_tokens"]
    assert first["actor/kl_loss"] > 0 < first["timing_s/old_log_prob"]  # in its second update


@pytest.mark.parametrize(
    ("ranks", "settings"), [(1, []), (3, []), (4, ["parallel.cp=2", "parallel.pp=2"])]
)
def test_a_replay_repeats_the_updates_in_any_layout(short, tmp_path, ranks, settings):
    _, text = train(tmp_path, *SHORT, f"rollout.replay={short}", *settings, ranks=ranks)
    assert maths(tmp_path) == pytest.approx(maths(short), rel=2e-3, abs=1e-6)
    assert "engine" not in text.replace("engine_sleep", "")


def test_the_saved_config_runs_again_and_keeps_the_earlier_run(short, tmp_path):
    train(tmp_path, recipe=short / "config.yaml")
    _, text = train(tmp_path, "run.resume=false", recipe=tmp_path / "config.yaml")
    assert maths(tmp_path) == maths(tmp_path / "earlier/1") == maths(short)
    assert "held an earlier run" in text


@pytest.mark.parametrize("launcher", ["nproc", "torchrun"])
@pytest.mark.slow
def test_two_ranks_from_a_launcher_train_as_one_does(short, tmp_path, launcher):
    command = ["-m", "megarl", "train", "tiny", f"run.dir={tmp_path}", *SHORT, "parallel.tp=2"]
    local = ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={free_port()}"]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", *local, *command]
    done = python(*([*command, "--nproc=2"] if launcher == "nproc" else torchrun), **LOOPBACK)
    assert done.returncode == 0, done.stderr
    assert maths(tmp_path) == pytest.approx(maths(short), rel=2e-3, abs=1e-6)


def test_seven_prompts_on_four_ranks_with_a_users_reward(tmp_path):
    rows = [{"prompt": str(n), "answer": 2**n} for n in range(7)] + [{"prompt": "1" * 17}]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "r.py").write_text("def f(ground_truth, **rest): return ground_truth")
    settings = [f"data.{split}={tmp_path}/a.jsonl" for split in ("train", "val")]
    settings += [
        f"reward.function={tmp_path}/r.py:f",
        "run.steps=null",
        "rollout.prompts_per_step=6",
    ]
    (before, first, last), text = train(tmp_path, *settings, ranks=4)
    assert before["val-core/default/reward/mean@1"] == pytest.approx(127 / 7)
    assert 6 * first["critic/score/mean"] + last["critic/score/mean"] == pytest.approx(127)
    assert "1 of 8 prompts in data.train are over 16 tokens" in text


def test_the_alarm_rings_when_the_sync_is_off(tmp_path):
    steps, text = train(tmp_path, *SHORT[:2], "rollout.sync_weights=false")
    gaps = [step["training/rollout_logprob_gap"] for step in steps]
    assert gaps[0] < 1e-4 < 0.01 < gaps[1] < gaps[2]
    assert text.count("warning: the log-prob gap") == 2


@pytest.mark.slow
def test_a_terminal_gets_progress_bars(tmp_path):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "megarl", "train", "tiny", f"run.dir={tmp_path}", *SHORT]
    with subprocess.Popen(command, stdout=theirs, env=environment(TERM="xterm")) as process:
        os.close(theirs)
        shown = b""
        with open(ours, "rb", buffering=0) as terminal, pytest.raises(OSError):
            while chunk := terminal.read(4096):  # ends in EIO
                shown += chunk
    assert process.returncode == 0
    assert b"step 2 gen" in shown
    assert b"128/128" in shown


def test_the_engines_logprobs_can_stand_in_for_the_old_policy(short, tmp_path):
    steps, text = train(tmp_path, *SHORT, "algorithm.old_logprobs=engine")
    assert maths(tmp_path) == pytest.approx(maths(short), rel=2e-3, abs=1e-6)  # in float32
    assert "approximate" in text
    assert all("timing_s/old_log_prob" not in step for step in steps)
    assert all(0 < step["training/rollout_logprob_gap"] < 1e-4 for step in steps)


def test_the_exact_kl_trains_and_a_step_is_traced(tmp_path):
    settings = ["run.steps=2", "data.val=[]", "algorithm.kl={coef: 0.1, estimator: exact}"]
    (first, second), _ = train(tmp_path, *settings, "run.profile=2")
    assert first["actor/kl_loss"] == 0 < second["actor/kl_loss"]
    (trace,) = (tmp_path / "profile").iterdir()
    assert trace.name == "step_2_rank_0.json.gz"
    names = {
        event["name"] for event in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    }
    assert {"gen", "reward", "pack", "update_actor", "sync_weights"} <= names


def test_one_ranks_failure_is_not_buried_by_the_others(tmp_path):
    (tmp_path / "r.py").write_text("import os\ndef f(**_): return 1 / int(os.environ['RANK'])")
    settings = [f"run.dir={tmp_path}", f"reward.function={tmp_path}/r.py:f"]
    text = megarl("train", "tiny", *settings, ranks=3, status=1).stderr
    assert "The reward failed on builtin:parity/val" in text
    assert text.count("Traceback") == text.count("ZeroDivisionError") == 1


def start_in_a_folder_of_ones_own(root):
    (folder := root / os.environ["RANK"]).mkdir()
    os.chdir(folder)


def test_every_rank_takes_the_first_ones_run_directory(tmp_path):
    settings = ["run.steps=1", "data.val=[]", "run.profile=1"]
    before = partial(start_in_a_folder_of_ones_own, tmp_path)
    megarl("train", "tiny", *settings, ranks=2, before=before)
    assert len(list(tmp_path.glob("0/runs/*/profile/*"))) == 2
    assert not list((tmp_path / "1").iterdir())
