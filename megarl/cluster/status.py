"""How a run ended, for launchers that can't see a rank's exit status."""

import contextlib
import os

from megarl.cluster.signals import STOP_STATUSES

_OUTCOMES = {0: "done", 2: "input"} | dict.fromkeys(STOP_STATUSES, "stopped")


def report(line: str) -> None:
    """Adds a line to the launcher's status file, if it has named one."""
    path = os.environ.get("MEGARL_STATUS_FILE")
    if path:
        with contextlib.suppress(OSError), open(path, "a") as file:  # silence reads as a crash
            file.write(line + "\n")


def report_exit(status: int) -> None:
    report(_OUTCOMES.get(status, "failed"))


def restarted() -> bool:
    """Whether a launcher has started this job again by itself."""
    launchers = ("SLURM", "TORCHELASTIC", "MEGARL")
    return any(os.environ.get(f"{name}_RESTART_COUNT", "0") != "0" for name in launchers)
