"""The watch over real ranks that train nothing. Their save writes a file."""

import os
from contextlib import contextmanager

import pytest

from megarl.cluster import watch as watch_module
from megarl.cluster.watch import Watch
from megarl.cluster.world import join_world
from megarl.config.run import Run
from megarl.errors import InputError, RunError
from tests.support import faults
from tests.support.processes import launch


@contextmanager
def watched(folder, stall_seconds=600):
    """A rank after its first step."""
    settings = Run(stall_minutes=stall_seconds / 60)
    with join_world(settings) as world, Watch(world, settings) as watch:

        def save(turn):
            (folder / f"saved_{world.rank}").write_text(str(turn))
            return f"saved turn {turn}"

        watch.on_stop = save
        watch.gate.enter(1)
        world.barrier()
        world.pulse.starting = False
        world.pulse.enter("step 2")
        yield world, watch


def savers(folder):
    return sorted(int(path.name[6:]) for path in folder.glob("saved_*"))


def _fail(folder, failing):
    try:
        with watched(folder) as (world, watch):
            if world.rank in failing:
                watch.stop_for_error()
                assert savers(folder) == list(range(world.size))
                assert watch.failed.is_set()
                raise InputError("the judge is gone")
            world.barrier()
    except InputError as error:
        os.write(2, f"rank {os.environ['RANK']} raised: {error}\n".encode())
        raise SystemExit(2) from None


@pytest.mark.parametrize(("ranks", "failing"), [(1, [0]), (2, [1]), (3, [0, 2])])
def test_an_error_has_all_ranks_save_and_is_then_raised(ranks, failing, tmp_path):
    done = launch(ranks, _fail, tmp_path, failing)
    assert done.returncode == 2, done.stderr
    assert done.stderr.count("stopped by an error; saved turn 1\n") == 1
    for rank in failing:
        assert f"rank {rank} raised: the judge is gone" in done.stderr


def _fail_and_not_save(folder, refuses):
    def refuse(turn):
        raise RunError("the step had begun")

    watch_module.SAVE_SILENCE = 1
    with watched(folder, stall_seconds=600 if refuses else 2) as (world, watch):
        watch.on_stop = refuse if refuses and world.rank else lambda turn: faults.hang()
        if world.rank == world.size - 1:
            watch.stop_for_error()
            raise RunError("the judge is gone")
        faults.hang()


@pytest.mark.parametrize(
    ("ranks", "refuses", "why"),
    [(2, True, "stopped by an error; the step had begun"), (1, False, "no rank has made progress")],
)
def test_an_error_is_raised_though_the_save_never_ends(ranks, refuses, why, tmp_path):
    done = launch(ranks, _fail_and_not_save, tmp_path, refuses, timeout=60)
    assert done.returncode == 1
    assert why in done.stderr
    assert "RunError: the judge is gone" in done.stderr
