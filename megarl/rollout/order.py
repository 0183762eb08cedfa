"""An order: one prompt's group of responses, on its way through the engines and the reward."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from megarl.data.episode import Course
from megarl.data.sample import Key, Sample
from megarl.data.sampler import Draw
from megarl.engines.engine import Request, Sampling
from megarl.rollout.calls import EpisodeRequest

VALIDATION_EPOCH = -1  # the `Draw.epoch` of a validation prompt
GREEDY_MEMBER = 0  # of a group that has a greedy response


def request_seed(run_seed: int, epoch: int, key: Key) -> int:
    """A request's seed, which is the same wherever it runs and differs from every other's."""
    entropy = [run_seed, epoch - VALIDATION_EPOCH, *key]  # none may be negative
    state = np.random.SeedSequence(entropy).generate_state(1, np.uint64)
    return int(state[0]) >> 1  # to fit an int64


@dataclass
class Order:
    """A group on a rank that looks after it, until a step or a validation collects it."""

    draw: Draw
    size: int  # responses
    sampling: Sampling
    shape_reward: Callable[[Sample], None] | None = None  # called on each scored sample
    has_episodes: bool = False  # in place of plain responses
    has_greedy: bool = False  # one of the responses, for ReMax's baseline
    held: list[Sample] = field(default_factory=list)  # the scored samples that are on this rank
    courses: list[Course] = field(default_factory=list)  # of their episodes

    @property
    def id(self) -> int:
        """The group's number in the engines and the reward pool.

        It is negative for validation, which may run beside training and also counts from 0.
        """
        if self.draw.epoch == VALIDATION_EPOCH:
            return -1 - self.draw.group
        return self.draw.group

    def is_greedy(self, member: int) -> bool:
        """Whether this member is ReMax's baseline, which is scored and counts in no statistic."""
        return self.has_greedy and member == GREEDY_MEMBER

    def requests(self, run_seed: int, members: range | None = None) -> list[Request]:
        """An engine request for each response, or for some."""
        draw = self.draw
        prompt = draw.prompt
        trains = draw.epoch != VALIDATION_EPOCH
        make = partial(EpisodeRequest, row=draw.prompt.row) if self.has_episodes else Request
        requests: list[Request] = []
        for member in members or range(self.size):
            seed = request_seed(run_seed, draw.epoch, Key(draw.group, member))
            key = Key(self.id, member)
            sampling = self.sampling
            if self.is_greedy(member):
                sampling = replace(sampling, temperature=0.0, top_p=1.0, top_k=None)
            requests.append(make(key, prompt.ids, sampling, seed, trains, images=prompt.images))
        return requests
