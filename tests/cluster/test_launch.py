"""How local ranks end. The launcher's patience is cut to 0.3 s, to keep these short."""

import os
import signal
import time

import pytest

from tests.support.launchers import launched, outcome

LOCAL = """
from megarl.cluster import launch
launch.LAST_WORDS_SECONDS = 0.3
sys.exit(launch.run_ranks(count, arguments))
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP, signal.SIGXCPU])
def test_a_signal_is_passed_on_and_a_slow_save_is_waited_for(number):
    with launched(LOCAL, "save=0", "save=1") as (launcher, _):
        launcher.send_signal(number)
        assert outcome(launcher) == (128 + number, 2, "")


def test_a_failure_kills_the_others_and_their_children_without_a_save():
    with launched(LOCAL, "parent", "exit=2") as (launcher, ranks):
        os.kill(ranks[1]["pids"][0], signal.SIGUSR2)
        assert outcome(launcher) == (2, 0, "")


def test_a_rank_that_dies_in_a_save_fails_the_job():
    with launched(LOCAL, "save=0", "save=200", "save=200") as (launcher, ranks):
        launcher.terminate()
        assert launcher.stdout.readline() == b"saved\n"
        os.kill(ranks[2]["pids"][0], signal.SIGKILL)
        assert outcome(launcher) == (1, 0, "error: rank 2 died of signal 9.\n")


def test_ctrl_c_lets_a_save_end():
    with launched(LOCAL, "save=0.5", "save=0.5") as (launcher, _):
        launcher.send_signal(signal.SIGINT)
        assert outcome(launcher) == (130, 2, "")


def test_a_second_ctrl_c_ends_even_a_save():
    with launched(LOCAL, "save=0", "save=200") as (launcher, _):
        launcher.terminate()
        assert launcher.stdout.readline() == b"saved\n"
        while launcher.poll() is None:
            launcher.send_signal(signal.SIGINT)
            time.sleep(0.2)
        assert outcome(launcher)[1:] == (0, "interrupted, without waiting for a save\n")


def test_a_killed_launcher_leaves_no_rank():
    with launched(LOCAL, "idle", "idle") as (launcher, _):
        launcher.kill()
        assert outcome(launcher) == (-9, 0, "")
