"""From an episode's last message, and what its calls sampled, to the sample that is trained on."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from megarl.data.episode import Course, Transcript
from megarl.data.sample import ROUTES, Key, Sample
from megarl.rollout.calls import EpisodeRequest
from megarl.rollout.episodes.messages import Ended, LineRecord

NO_CALL = "It ended without a call of the model."
NO_ROOM = "Its first messages leave no room for a response. Raise data.max_prompt_tokens."


def new_part(turn: Sample, known: int) -> Sample:
    """A call's sample without what its line has already, of which every call has a copy.

    A token keeps the routes that it had first. The last of the `known` ids has none yet.
    """
    inputs = dict(turn.inputs)
    if known and ROUTES in inputs:
        inputs[ROUTES] = inputs[ROUTES][known - 1 :].copy()
    return replace(turn, prompt_ids=np.empty(0, np.int32), inputs=inputs)


def episode_sample(request: EpisodeRequest, ended: Ended, turns: Mapping[int, Sample]) -> Sample:
    """`turns` has the `new_part` of each call. An episode that made none has failed."""
    course = ended.course
    if not ended.lines:
        if not course.failed:
            error = NO_ROOM if course.ending == "tokens" else NO_CALL
            course = replace(course, ending="error", error=error)
        return replace(_empty(request), course=course, transcript=ended.transcript)
    first, *later = [_line(request.key, line, turns) for line in ended.lines]
    last_turn = turns[max(call for line in ended.lines for call in line.calls)]
    finish = "length" if course.ending == "tokens" else last_turn.finish
    return replace(
        first, finish=finish, later_lines=later, course=course, transcript=ended.transcript
    )


def lost_sample(request: EpisodeRequest, ending: str, error: str) -> Sample:
    """Of an episode that went down with its worker."""
    course = Course(ending, error, 1, {}, generate_seconds=0, wait_seconds=0, tool_seconds={})
    transcript = Transcript([], 0, [], None, reward_is_final=False, extras={}, extra_info={})
    return replace(_empty(request), course=course, transcript=transcript)


def _empty(request: EpisodeRequest) -> Sample:
    no_ids = np.empty(0, np.int32)
    return Sample(request.key, request.ids, no_ids, np.empty(0, np.float32), no_ids, "stop")


def _line(key: Key, line: LineRecord, turns: Mapping[int, Sample]) -> Sample:
    own = [turns[call] for call in line.calls]
    sample = Sample(
        key,
        line.prompt_ids,
        line.response_ids,
        logprobs=np.concatenate([turn.logprobs for turn in own]),
        versions=np.concatenate([turn.versions for turn in own]),
        spans=line.spans,
        images=own[-1].images,
    )
    if ROUTES in own[0].inputs:
        sample.inputs[ROUTES] = np.concatenate([turn.inputs[ROUTES] for turn in own])
    return sample
