import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megarl.config.load import load_config
from megarl.data.sample import Key, Summary
from megarl.data.summaries import Summaries
from megarl.monitor.flow import Flow
from megarl.monitor.journal import Journal, digest
from megarl.monitor.metrics import batch_metrics
from megarl.monitor.timeline import MAX_LEVELS, MAX_SPANS, Timeline

SAMPLE = Summary(Key(0, 0), 5, 1, "stop", 1.0, {}, b"", 0.0)


def play(colocated, script):
    """Each phase has stretches of (seconds, running, unscored, tokens, reward seconds)."""
    now = 0
    timeline = Timeline(colocated, lambda: now)
    for phase, stretches in script:
        with timeline.phase(phase):
            for seconds, *flow in stretches:
                if flow:
                    timeline.flow(Flow(*flow[:2], 0, *flow[2:], 1, 2))
                now += seconds
    return timeline.end(16)


def test_a_step_by_hand():
    """Engines are full with 8 samples, so 8 s with 2 lose 6. Validation counts for nothing."""
    metrics, picture = play(
        True,
        [
            ("gen", [(2, 16, 0, 0, 0), (8, 2, 14, 140, 0)]),
            ("reward", [(3, 0, 5, 300, 16), (1, 0, 1, 300, 22), (0, 0, 0, 300, 23)]),
            ("update_actor", [(5,)]),
            ("testing", [(7, 50, 9, 300, 30), (0, 0, 0, 300, 40)]),
        ],
    )
    assert metrics == {
        "perf/generated_tokens": 300,
        "perf/engine_busy_s": 10,
        "perf/engine_tail_s": 6,
        "perf/engine_occupancy": 0.4,
        "perf/reward_work_s": 23,
        "perf/reward_queued_s": 11,
        "perf/reward_queued_wait_s": 3,
        "perf/reward_workers": 2,
    }
    assert picture["spans"][1:3] == [["reward", 10, 14], ["update_actor", 14, 19]]
    assert picture["flow"][:2] == [[2, 16, 0, 0], [8, 2, 14, 0]]


def test_colocated_engines_pause_for_training_and_split_ones_go_on():
    start, train, rest = ("gen", [(2, 16, 0, 0, 0)]), ("update_actor", [(5,)]), ("gen", [(3,)])
    assert play(True, [start, train, rest])[0]["perf/engine_busy_s"] == 5
    assert play(False, [start, train, rest])[0]["perf/engine_busy_s"] == 10


@settings(max_examples=10)
@given(st.randoms(use_true_random=True))
def test_thinning_keeps_the_time_and_the_area(chance):
    stretches = [(chance.randint(1, 9), chance.randint(0, 99), 0, 0, 0) for _ in range(150)]
    _, picture = play(True, [(("gen", "reward")[i % 2], [s]) for i, s in enumerate(stretches)])
    spans, flow, seconds = picture["spans"], picture["flow"], sum(s[0] for s in stretches)
    assert len(flow) <= MAX_LEVELS and len(spans) <= MAX_SPANS
    assert sum(level[0] for level in flow) == sum(b - a for _, a, b in spans) == seconds
    area = sum(s[0] * s[1] for s in stretches)
    assert sum(level[0] * level[1] for level in flow) == pytest.approx(area, abs=0.05 * seconds)


def test_only_the_first_steps_of_an_hour_have_detail():
    journal = Journal(load_config("tiny"), 1, 100)
    batch = Summaries.of([SAMPLE])
    lines = [journal.line(batch, [0, 2, 2], {"spans": [["gen", 0, 1]]}) for _ in range(100)]
    assert ["spans" in line for line in lines] == [True] * 64 + [False] * 36
    assert lines[-1]["staleness"] == [1, 0, 2] and len(json.dumps(lines[-1])) < 100


def test_settings_count_as_new_if_they_change_a_steps_time():
    def of(*overrides):
        return digest(load_config("tiny", overrides))

    assert of() == of("run.steps=99", "run.dir=moved")
    assert len({of(), of("run.save_every=4"), of("run.save_minutes=4"), of("rollout.gpus=1")}) == 4


def test_the_share_of_groups_with_equal_rewards_leaves_out_lone_samples():
    rewards = [(0, 1.0), (0, 1.0), (1, 1.0), (1, 0.5), (2, 0.0)]
    batch = [replace(SAMPLE, key=Key(group, 0), reward=x) for group, x in rewards]
    assert batch_metrics(Summaries.of(batch))["training/equal_reward_ratio"] == 0.5
    assert "training/equal_reward_ratio" not in batch_metrics(Summaries.of(batch[3:]))
