"""What a reward function sees of an episode, and how the episode's own reward joins its score."""

import math
from dataclasses import replace

import numpy as np
import pytest

from megarl.config.reward import Reward
from megarl.data.episode import Course, Transcript
from megarl.data.row import Row
from megarl.data.sample import Key, Sample
from megarl.rewards.response import Response
from megarl.rewards.score import Score
from megarl.rollout.episodes.scoring import as_episode, needs_function, with_own_reward

ROW = Row("Hi", "games", None, {"level": 1}, "row 1")
SAID = Transcript([], 0, ["call", "answer"], None, False, {}, {"tool_rewards": [0.5]})


def episode(ending="done", **transcript):
    ids = np.ones(1, np.int32)
    sample = Sample(Key(0, 0), ids, ids, np.zeros(1, np.float32), ids)
    sample.course = Course(ending, "", 2, {}, 0, 0, {})
    sample.transcript = replace(SAID, **transcript)
    return sample


@pytest.mark.parametrize(
    ("sample", "without_function", "with_function"),
    [
        (episode(), True, True),  # tools alone: the source's built-in reward will do
        (episode(reward=0.0), False, True),
        (episode(reward=1.0, reward_is_final=True), False, False),
        (episode("time"), False, False),
    ],
)
def test_when_a_function_is_called(sample, without_function, with_function):
    assert needs_function(sample, ROW, Reward()) == without_function
    assert needs_function(sample, ROW, Reward(sources={"games": "builtin:math"})) == with_function


def test_a_tools_text_reaches_a_reward_only_in_verls_form():
    whole = Response(ROW, "call, the tool says 42, answer")
    seen = as_episode(whole, SAID, Reward())
    assert (seen.text, seen.row.extra_info) == ("answer", {"level": 1, "tool_rewards": [0.5]})
    assert as_episode(whole, SAID, Reward(episode_text="whole_response")).text == whole.text
    assert ROW.extra_info == {"level": 1}


def test_the_sum_and_its_failures():
    earned = episode(reward=2.0, extras={"won": 1.0})
    assert with_own_reward(Score(0.5, {"acc": 0}), earned, ROW, True) == Score(
        2.5, {"won": 1, "acc": 0}
    )
    abstention = Score(0.0, {}, left_out=True)
    assert not with_own_reward(abstention, earned, ROW, True).left_out
    assert with_own_reward(replace(abstention, status="error"), earned, ROW, True).left_out
    assert with_own_reward(Score(0.0, {}), episode(reward=math.nan), ROW, True).status == "nan"

    crashed = episode("error", reward=2.0)
    assert with_own_reward(Score(0.0, {}), crashed, ROW, trains=True).left_out
    assert with_own_reward(Score(0.0, {}), crashed, ROW, trains=False) == Score(0.0, {})
