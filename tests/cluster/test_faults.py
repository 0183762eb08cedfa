"""Real ranks that die, stall or disagree."""

import os
import signal
import subprocess
import time
from functools import partial

import pytest

from tests.support import faults
from tests.support.faults import at
from tests.support.processes import launch, megarl, read_jsonl

SMALL = ["data.val=[]", "rollout={prompts_per_step: 2, samples_per_prompt: 4}", "run.steps=4"]


def train(run, *settings, **options):
    return megarl("train", "tiny", f"run.dir={run}", *SMALL, *settings, **options)


def test_a_stall_names_the_rank_its_phase_and_its_stack(tmp_path):
    stuck = at("step 2 pack", faults.hang, rank=1)
    done = train(tmp_path, "run.stall_minutes=0.07", ranks=2, before=stuck, status=1)
    first, second = done.stderr.split("\nrank ")[1:3]
    assert "no rank has made progress for 0.07 minutes (run.stall_minutes)" in done.stderr
    assert first.startswith("1 on ") and "in step 2 pack" in first and "in hang" in first
    assert second.startswith("0 on ") and " waits in step 2 pack" in second
    assert f"stopped by the stall; saved {tmp_path}/checkpoints/step_1" in done.stderr


def test_a_reward_that_outlasts_the_stall_limit_is_no_stall(tmp_path):
    slow = "import time\ndef score(**_):\n    time.sleep(0.8)\n    return 1.0\n"
    (tmp_path / "slow.py").write_text(slow)
    reward = f"reward={{function: '{tmp_path}/slow.py:score', workers: 1}}"
    train(tmp_path, reward, "run={steps: 1, stall_minutes: 0.07}")
    assert read_jsonl(tmp_path / "metrics.jsonl")[0]["timing_s/reward"] > 0.07 * 60


def _die():
    time.sleep(1)  # so that a heartbeat has this frame
    faults.send(signal.SIGKILL)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_dead_rank_is_named_by_the_other(rank, tmp_path):
    dies = at("step 2 update_actor", _die, rank=rank)
    done = train(tmp_path, ranks=2, before=dies, status=-signal.SIGKILL)
    assert f"error: rank {rank} on " in done.stderr
    assert "It was last seen in step 2 update_actor" in done.stderr and "in _die" in done.stderr
    assert "Traceback" not in done.stderr


def _differ():
    if os.environ["RANK"] == "1":
        from megarl.cluster import preflight

        preflight.__version__ = "0.0.0"


def test_ranks_must_agree_on_versions(tmp_path):
    done = train(tmp_path / "run", ranks=2, before=_differ, status=2)
    assert "The ranks disagree on megarl: rank 0" in done.stderr and "has 0.0.0" in done.stderr
    assert not (tmp_path / "run").exists()


def _check_each_in_its_own_folder(root):
    from megarl.cluster import preflight
    from megarl.cluster.world import join_world
    from megarl.errors import InputError

    preflight.SHARE_SECONDS = 0.3
    with join_world() as world:
        with pytest.raises(InputError, match=r"disagree on optimizer.lr: .* has 0, .* has 1"):
            preflight.check_agreement(world, {"optimizer.lr": world.rank})
        with (
            pytest.raises(InputError, match="is not the same folder on"),
            preflight.claim(world, root / str(world.rank), shared=True),
        ):
            pass


def test_ranks_must_agree_on_settings_and_share_the_directory(tmp_path):
    done = launch(2, _check_each_in_its_own_folder, tmp_path)
    assert done.returncode == 0, done.stderr


def _alone():
    os.environ["WORLD_SIZE"] = "2"


def test_a_rank_that_never_comes_is_reported(tmp_path):
    done = train(tmp_path, "run.start_minutes=0.02", before=_alone, status=1)
    assert "can't reach the other ranks through 127.0.0.1" in done.stderr


def _block_the_save_until_a_signal(draft):
    def block():
        draft.parent.mkdir()
        draft.touch()

    def clear_and_stop():
        draft.unlink()
        faults.send_and_hang(signal.SIGTERM)

    at("step 1 update_actor", block, rank=0)()
    at("step 2 pack", clear_and_stop, rank=0)()


def test_a_stop_tries_again_to_save_a_step_whose_save_has_failed(tmp_path):
    fault = partial(_block_the_save_until_a_signal, tmp_path / "checkpoints/.step_1.partial")
    done = train(tmp_path, "run.save_every=1", ranks=2, before=fault, status=128 + signal.SIGTERM)
    assert f"stopped by SIGTERM; saved {tmp_path}/checkpoints/step_1" in done.stderr


def _fill(disk):
    subprocess.run(["dd", "if=/dev/zero", f"of={disk}/filler", "bs=4k"], capture_output=True)


def _fill_then_clear(disk):
    at("step 2 update_actor", _fill, disk)()
    at("step 4 update_actor", os.remove, disk / "filler")()


def test_a_run_outlives_a_full_disk(tmp_path):
    mount = ["mount", "-t", "tmpfs", "-o", "size=40m", "none", tmp_path]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("needs the right to mount a small disk")
    try:
        run = tmp_path / "run"
        done = train(run, "run.save_every=1", before=partial(_fill_then_clear, tmp_path))
        assert "Step 2 was not saved: the disk of" in done.stderr
        assert "can't be written ([Errno 28] No space left on device)" in done.stderr
        assert "Traceback" not in done.stderr
        assert {p.name for p in run.glob("checkpoints/*")} >= {"step_1", "step_4"}
        steps = read_jsonl(run / "metrics.jsonl")
        assert [line["step"] for line in steps] == [1, 2, 3, 4]
        assert sum(line.get("checkpoint/failed", 0) for line in steps) >= 1
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)
