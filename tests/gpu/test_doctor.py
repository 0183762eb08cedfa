"""The doctor's checks of cards and of NCCL."""

import json

import torch

from tests.support.processes import python


def test_healthy_cards_pass(tmp_path):
    done = python("-m", "megarl", "doctor", "--json", f"--dir={tmp_path}")
    assert done.returncode == 0, done.stdout + done.stderr
    checks = json.loads(done.stdout)["checks"]
    count = torch.cuda.device_count()
    assert f"{count} × {torch.cuda.get_device_name()}" in checks["GPUs"]
    assert count == 1 or f"all-reduce of {count} ranks" in checks["NCCL"]
