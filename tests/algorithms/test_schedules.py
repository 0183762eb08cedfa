import pytest

from megarl.algorithms.schedules import Stages, learning_rate
from megarl.config.algorithm import Optimizer
from megarl.config.load import load_config
from megarl.errors import InputError


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({"schedule": "linear"}, [2, 1.5, 1, 0.5]),
        ({"warmup_steps": 2}, [0, 1, 2, 2]),
        ({"warmup_ratio": 0.5, "schedule": "linear"}, [0, 1, 2, 1]),
        ({"warmup_steps": 1, "schedule": "cosine", "min_lr_ratio": 0.5}, [0, 2, 1.75, 1.25]),
    ],
)
def test_learning_rates(settings, rates):
    found = [learning_rate(Optimizer(lr=2.0, **settings), step, 4) for step in (1, 2, 3, 4)]
    assert found == pytest.approx(rates)


def stages(text):
    return Stages(load_config("tiny", [f"rollout.max_response_tokens={text}"]).rollout.stages)


@pytest.mark.parametrize(
    ("clipped", "begins"),
    [
        ([0.1, 0.3, 0.35, 0.4, 0.5], 5),
        ([0.9, 0.8, 0.7, 0.6, 0.5, 0.4], None),  # the model is learning to be brief
        ([0.3] * 6, None),
        ([0.3, 0.4, 0.1, 0.5, 0.6, 0.1], None),
        ([1.0] * 6, 4),
    ],
)
def test_a_stage_begins_when_the_clipped_share_stays_high_and_rises(clipped, begins):
    schedule, began = stages("[{tokens: 4}, {tokens: 8, when_clipped: 0.2, patience: 3}]"), []
    for step, share in enumerate(clipped, 1):
        began += [step] * len(schedule.begin(step))
        schedule.clipped.append(share)
    assert began == [begins] * bool(begins)


def test_a_due_stage_takes_earlier_ones_along_and_inherits_their_group_size():
    middle = "{tokens: 8, when_clipped: 0.5, samples_per_prompt: 3}"
    schedule = stages(f"[{{tokens: 4}}, {middle}, {{tokens: 9, from_step: 3}}]")
    began = [[s.tokens for s in schedule.begin(step)] for step in (1, 2, 3, 4)]
    assert began == [[], [], [8, 9], []]
    assert [s.samples_per_prompt for s in schedule.stages] == [8, 3, 3]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[{tokens: 4}, {tokens: 8}]", "give each later stage a from_step"),
        ("[4, 8]", "stage 1 must be like"),
        ("[{tokens: 4}, {tokens: 8, from_stp: 3}]", "stage 2 has from_stp.*mean from_step"),
        ("[{tokens: 4}, {from_step: 3}]", "stage 2 lacks tokens"),
        ("[{tokens: 4}, {tokens: 0, from_step: 3}]", "tokens of stage 2 is 0"),
        ("[{tokens: 4, from_step: 7}]", "first stage begins at step 1"),
        ("[{tokens: 4}, {tokens: 5, from_step: 7}, {tokens: 6, from_step: 7}]", "must be above"),
    ],
)
def test_a_bad_schedule(text, message):
    with pytest.raises(InputError, match=message):
        stages(text)
