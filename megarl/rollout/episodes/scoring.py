"""An episode's reward: its own, its reward function's, or their sum."""

from dataclasses import replace

from megarl.config.reward import Reward
from megarl.data.episode import Transcript
from megarl.data.row import Row
from megarl.data.sample import Sample
from megarl.rewards.response import Response
from megarl.rewards.score import Score, read_result


def names_function(settings: Reward, row: Row) -> bool:
    """Whether a setting names a reward for the row. If not, its source's built-in one may do."""
    return any(part.reference for part in settings.parts_for(row.data_source))


def needs_function(sample: Sample, row: Row, settings: Reward) -> bool:
    """Whether a reward function scores a sample, which may be a plain response."""
    transcript = sample.transcript
    if transcript is None:
        return True
    if sample.is_failed_episode or transcript.reward_is_final:
        return False
    return transcript.reward is None or names_function(settings, row)


def as_episode(response: Response, transcript: Transcript, settings: Reward) -> Response:
    """What a reward sees of an episode. With the last turn alone, no tool's text can earn any."""
    row = replace(response.row, extra_info=response.row.extra_info | transcript.extra_info)
    return replace(
        response,
        row=row,
        text=transcript.texts[-1] if settings.episode_text == "last_turn" else response.text,
        messages=transcript.messages,
        prompt_messages=transcript.prompt_messages,
    )


def with_own_reward(score: Score, sample: Sample, row: Row, trains: bool) -> Score:
    """A function's score, or 0, plus what an episode has earned by itself.

    A failed episode has no reward to train on. In validation it counts as wrong.
    """
    transcript = sample.transcript
    if transcript is None:
        return score
    if sample.is_failed_episode:
        return Score(0.0, {}, left_out=trains)
    own = read_result(transcript.extras | {"score": transcript.reward or 0.0}, row)
    if own.status != "ok":
        return own
    return replace(
        score,
        value=score.value + own.value,
        extras=own.extras | score.extras,
        invalid=own.invalid + score.invalid,
        # Where the functions only abstain, the episode's own reward still stands.
        left_out=score.left_out and (score.status != "ok" or transcript.reward is None),
    )
