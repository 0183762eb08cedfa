"""The staleness bound, under any order of finishing, with losses and resumes."""

import random
from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from megarl.data.sampler import Sampler
from megarl.rollout.backlog import Backlog


def backlog(per_step, staleness, total, prompts=1000):
    sampler = Sampler(range(prompts), 0, True, total, prompts)
    return sampler, Backlog(sampler, per_step, staleness, -(-total // per_step))


def test_short_groups_go_first_until_a_long_one_would_expire():
    _, b = backlog(2, 1, 20)
    assert b.admit(99) == [0, 1, 2, 3]
    b.finish(2)
    assert b.take() is None
    b.finish(3)
    assert b.take() == [2, 3]
    assert not b.admit(99)  # these would be two steps old
    b.set_version(1)
    assert b.admit(99) == [4, 5]
    for group in (4, 5, 1):
        b.finish(group)
    assert b.take() is None
    b.finish(0)
    assert b.take() == [0, 1]


@settings(max_examples=400)
@given(
    st.integers(1, 5),
    st.integers(0, 4),
    st.integers(1, 12),
    st.integers(1, 4),
    st.sampled_from([0, 0, 0.6]),
    st.integers(0, 2**32),
)
def test_the_bound_holds_and_each_prompt_is_used_once_an_epoch(
    per_step, staleness, prompts, epochs, dull, seed
):
    """Engines and trainer move in any order, as in a split run."""
    chance, total = random.Random(seed), prompts * epochs
    sampler, b = backlog(per_step, staleness, total, prompts)
    running, draws, began, used, sizes, step, training = {}, {}, {}, [], [], 0, False
    saved = (0, [], [], [], 0)
    for _ in range(200_000):
        if len(used) == total:
            break
        for draw in map(sampler.draw, b.admit(chance.randrange(-2, 4))):
            draws[draw.group], began[draw.group] = draw, b.version
            running[draw.group] = int(chance.paretovariate(0.8)) % 40
        for group in list(running):
            running[group] -= chance.randrange(3)
            if chance.random() < 0.01:  # its replica dies
                running[group] = chance.randrange(10)
            elif running[group] < 0:
                del running[group]
                if not b.finish(group, chance.random() >= dull):
                    used.append(group)
        if training and chance.random() < 0.3:
            b.set_version(step)
            training = False
        elif not training and (taken := b.take()) is not None:
            step, training = step + 1, True
            assert all(step - 1 - began[group] <= staleness for group in taken)
            used, sizes = used + taken, [*sizes, len(taken)]
        elif training and chance.random() < 0.2:
            saved = (sampler.position, b.pending + sampler.again, list(used), list(sizes), step)
        elif chance.random() < 0.01:  # a kill, and a resume that may have another bound
            position, pending, used, sizes, step = saved
            staleness, used, running, training = chance.randrange(5), list(used), {}, False
            sampler, b = backlog(per_step, staleness, total, prompts)
            sampler.position, sampler.again = position, sorted(pending)
            b.set_version(step)
    assert sorted(used) == list(range(total))
    assert set(Counter((draws[g].epoch, draws[g].prompt) for g in used).values()) == {1}
    assert set(sizes[:-1]) <= {per_step} and 0 < sizes[-1] <= per_step
