import math
from dataclasses import replace
from itertools import combinations
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.plugin_util import markdown_to_safe_html

from megarl.data.sample import Key, Summary
from megarl.data.summaries import Summaries
from megarl.monitor import board, console
from megarl.monitor.alarm import GapAlarm
from megarl.monitor.board import as_code_block
from megarl.monitor.metrics import batch_metrics, speed_metrics
from megarl.monitor.validation import best_of, validation_metrics

BATCH = [
    Summary(Key(0, 0), 5, 1, "stop", 1.0, {"acc": 1.0}, b"", 0.0),
    Summary(Key(0, 1), 5, 3, "length", 0.5, {"acc": 0.0}, b"", 0.0),
]


@pytest.mark.parametrize(
    ("truncated", "gaps", "first_warning"),
    [
        (False, [0.012, 0.011, 0.014, 0.02, 0.013], None),
        (False, [1e-7, 3e-7, 1e-6, 9e-6], None),
        (False, [0.012, 0.011, 0.05], 2),
        (False, [0.01 * 1.1**n for n in range(30)], 10),  # a slow drift never becomes normal
        (False, [0.4], 0),
        (True, [0.4, 0.45, 0.5, 1.2], 3),
    ],
)
def test_the_gap_alarm(truncated, gaps, first_warning):
    alarm = GapAlarm(truncated)
    assert next((i for i, gap in enumerate(gaps) if alarm.check(gap)), None) == first_warning


def test_a_few_samples_ring_the_alarm_only_for_a_large_gap():
    """These are a healthy run's gaps, from the 8 of its 256 samples that it computed."""
    alarm = GapAlarm(truncated=False)
    assert not alarm.check(0.006)
    for gap in (0.0031, 0.0026, 0.0172, 0.0185):
        assert not alarm.check(gap, skipped=248 / 256)
    assert not alarm.check(0.013)  # the low ones did not become the usual
    assert "more than rounding" in alarm.check(0.2, skipped=248 / 256)


def test_metrics_by_hand():
    metrics = batch_metrics(Summaries.of(BATCH))
    assert metrics["critic/score/mean"] == 0.75
    assert metrics["response_length/mean"] == 2
    assert metrics["response_length/clip_ratio"] == metrics["reward/acc/mean"] == 0.5


def of_source(source, *summaries):
    return Summaries.of([replace(summary, data_source=source) for summary in summaries])


def test_validation_by_hand():
    """Two prompts, with 1 and 3 of 4 right. One wrong answer is a reward that failed."""
    right, wrong = BATCH
    samples = [right, wrong, wrong, replace(wrong, extras={}), right, right, wrong, right]
    assert validation_metrics(of_source("a/b", *samples), 4) == pytest.approx(
        {
            "val-core/a/b/acc/mean@4": 0.5,
            "val-aux/a/b/acc/mean@4/stderr": 0.25,
            "val-core/a/b/acc/pass@2": (0.5 + 1) / 2,
            "val-aux/a/b/acc/pass@2/stderr": 0.25,
            "val-core/a/b/acc/pass@4": 1,
            "val-aux/a/b/acc/pass@4/stderr": 0,
            "val-aux/a/b/reward/mean@4": 0.75,
            "val-aux/a/b/response_length/mean@4": 2,
            "val-aux/a/b/clip_ratio/mean@4": 0.5,
        }
    )


@given(st.lists(st.floats(-9, 9), min_size=3, max_size=8))
def test_the_best_of_three_is_the_mean_over_all_triples(values):
    expected = np.mean([max(triple) for triple in combinations(values, 3)])
    assert best_of(np.array([values]), 3) == pytest.approx([expected], abs=1e-9)


def test_a_value_that_is_no_number_is_no_score():
    right, wrong = BATCH
    unknown = replace(right, extras={"acc": math.nan})
    assert batch_metrics(Summaries.of([right, unknown, wrong]))["reward/acc/mean"] == 0.5
    some = validation_metrics(of_source("a", right, unknown), 1)
    assert some["val-core/a/acc/mean@1"] == 0.5  # it counts as wrong
    assert math.isnan(validation_metrics(of_source("a", unknown), 1)["val-core/a/acc/mean@1"])


@given(st.lists(st.floats(), min_size=1), st.integers(0, 3))
def test_any_numbers_make_a_histogram(values, roundings):
    values = np.array(values)
    if roundings:
        values = np.array([values[0], *[np.nextafter(values[0], 0)] * roundings])
    record = board.histogram(3, "reward", values)
    chart = Event.FromString(record[12:-4]).summary.value
    assert sum(sum(one.histo.bucket) for one in chart) == np.isfinite(values).sum()


def test_throughput_is_for_each_gpu_of_trainer_and_engines():
    world = SimpleNamespace(size=2)
    batch = Summaries.of(BATCH)
    assert speed_metrics(batch, {"step": 2.0}, None, world, 5)["perf/throughput"] == 14 / 2 / 7


def test_text_cannot_drive_the_terminal(capsys):
    console.say("a\x1b]0;title\x07\r[red]é\ud800\n")
    assert capsys.readouterr().out == "a\\x1b]0;title\\x07\\r[red]é\\ud800\n\n"


def test_text_stays_text_in_tensorboard():
    html = markdown_to_safe_html(as_code_block("```\n# big\n````\n![](x.png) <b>bold</b>"))
    assert "&lt;b&gt;bold" in html
    assert not any(tag in html for tag in ("<h1", "<img", "<b>"))


def test_a_long_phase_prints_plain_lines_off_a_terminal(monkeypatch, capsys):
    monkeypatch.setattr(console, "PLAIN_PROGRESS_SECONDS", 0)
    with console.progress("step 3 gen", 8) as advance:
        advance(2)
        advance(3)
    assert capsys.readouterr().out == "  step 3 gen: 2/8\n  step 3 gen: 5/8\n"


def test_an_ascii_console_shows_escapes(tmp_path):
    with (tmp_path / "log").open("w", encoding="ascii") as file:
        console.say("zoë", file)
    assert (tmp_path / "log").read_text() == "zo\\xeb\n"
