"""Output that nobody reads."""

import os
import subprocess
import sys

import pytest

from tests.support.processes import environment

NOISY = """
import logging, sys
from megarl.cluster.streams import outlive_readers
from megarl.monitor.console import progress, say, warn
kept = sys.stdout
outlive_readers()
say("a step")
warn("a warning")
logging.error("a library's log")
print("x" * 100_000, file=kept)
with progress("generating", 2) as advance:
    advance(1)
print("left for the flush at exit", end="")
sys.exit(7)
"""


def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    return writer


def lost_terminal():
    master, slave = os.openpty()
    os.close(master)
    return slave


def full_disk():
    return os.open("/dev/full", os.O_WRONLY)


def run_into(descriptor, *arguments, errors_too=True, unbuffered=""):
    with open(descriptor, "wb") as file:
        return subprocess.run(
            [sys.executable, *map(str, arguments)],
            stdout=file,
            stderr=file if errors_too else subprocess.PIPE,
            env=environment(PYTHONUNBUFFERED=unbuffered),
        )


@pytest.mark.parametrize(
    ("broken", "unbuffered"),
    [(closed_pipe, ""), (closed_pipe, "1"), (lost_terminal, ""), (full_disk, "")],
)
def test_failed_writes_leave_the_exit_status_alone(broken, unbuffered):
    assert run_into(broken(), "-c", NOISY, unbuffered=unbuffered).returncode == 7


def test_streams_may_be_closed_from_the_start():
    command = ["sh", "-c", '"$0" -c "$1" >&- 2>&-', sys.executable, NOISY]
    assert subprocess.run(command, env=environment()).returncode == 7


def test_a_reward_may_print_to_a_closed_pipe(tmp_path):
    (tmp_path / "loud.py").write_text("def score(**_):\n    print('hello')\n    return 0.625\n")
    (tmp_path / "one.jsonl").write_text('{"prompt": "1 + 1", "answer": "2", "response": "2"}\n')
    command = [sys.executable, "-m", "megarl", "score", tmp_path / "one.jsonl", "reward.workers=1"]
    command.append(f"reward.function={tmp_path}/loud.py:score")
    with open(closed_pipe(), "wb") as errors:
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=errors, env=environment())
    assert b"0.625" in done.stdout


def test_a_short_command_ends_quietly_with_its_reader(tmp_path):
    (tmp_path / "one.jsonl").write_text('{"prompt": "1 + 1", "answer": "2"}\n')
    arguments = ["-m", "megarl", "data", tmp_path / "one.jsonl", "--rows"]
    done = run_into(closed_pipe(), *arguments, errors_too=False)
    assert done.returncode == 1
    assert b"Error" not in done.stderr
