"""A rank with no model, for testing launchers: `idle_rank.py PART...`, with a part for each rank.

`save=S` takes S seconds to save, `exit=N` exits with N at SIGUSR2, `parent` has a child, and `talk`
prints lines in halves.
"""

import json
import os
import signal
import subprocess
import sys
import time

part = sys.argv[1 + int(os.environ["RANK"])]


def save(number, _):
    time.sleep(float(part[5:]) if part.startswith("save=") else 0)
    os.write(1, b"saved\n")
    os._exit(128 + number)


for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP, signal.SIGINT, signal.SIGXCPU):
    signal.signal(number, save)
if part.startswith("exit="):
    signal.signal(signal.SIGUSR2, lambda *_: os._exit(int(part[5:])))
for _ in range(50 if part == "talk" else 0):
    os.write(2, b"a line \xff in")
    time.sleep(0.005)
    os.write(2, b" two halves\n")
pids = [os.getpid(), *([subprocess.Popen(["sleep", "300"]).pid] if part == "parent" else [])]
hello = {"pids": pids, "above": os.getppid(), "cwd": os.getcwd(), "argv": sys.argv[1:]}
names = [*os.environ.get("MEGARL_SHOW", "").split(), "RANK"]
os.write(1, json.dumps(hello | {name: os.environ.get(name) for name in names}).encode() + b"\n")
time.sleep(300)
