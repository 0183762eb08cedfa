"""The clock behind the report's stragglers, on a card."""

import time

import pytest
import torch

from megarl.monitor.pace import WorkClock


def test_it_times_queued_work_and_not_the_wait_after_it():
    matrix = torch.ones(8192, 8192, device="cuda")
    torch.mm(matrix, matrix).sum().item()
    clock = WorkClock()
    start = time.perf_counter()
    with clock.timing():
        for _ in range(20):
            torch.mm(matrix, matrix)
    torch.cuda.synchronize()
    expected = time.perf_counter() - start
    time.sleep(expected)
    assert clock.take("trainer", 0, 0).seconds == pytest.approx(expected, rel=0.2)
