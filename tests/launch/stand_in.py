"""A rank that keeps to megarl's side of the launchers' contract, and starts in an instant.

PLAN has a word for each start: wait, save (and crash), crash, input, interrupted or done.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

rank, run = os.environ["RANK"], Path(os.environ["MEGARL_RUN_DIR"])
start = len(list(run.glob(f"rank{rank}-*")))
part = os.environ["PLAN"].split()[start]


def report(line):
    with open(os.environ["MEGARL_STATUS_FILE"], "a") as file:
        print(line, file=file)


signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
(run / f"new{rank}").write_text(json.dumps({"argv": sys.argv[1:], **os.environ}))
(run / f"new{rank}").rename(run / f"rank{rank}-{start}")
if part == "wait":
    signal.sigwait([signal.SIGTERM])
    time.sleep(1)
    report("saved 9")
    report("stopped")
    sys.exit(143)
if part == "interrupted":
    report("stopped")
    sys.exit(130)
if part == "save" and rank == "0":
    report(f"saved {start + 1}")
if part == "input" and rank == "1":
    report("input")
    (run / "left").touch()
    sys.exit(2)
while part == "input" and not (run / "left").exists():  # rank 0 fails because rank 1 has left
    time.sleep(0.01)
sys.exit(0 if part == "done" else 1)
