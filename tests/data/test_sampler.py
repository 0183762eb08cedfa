from hypothesis import given
from hypothesis import strategies as st

from megarl.data.sampler import Sampler


def take(sampler, count):
    return [sampler.draw(group) for group in sampler.take_groups(count)]


@given(st.integers(1, 30), st.integers(1, 40), st.integers(0, 99))
def test_each_epoch_has_each_prompt_once_at_any_step_size(count, step, seed):
    sampler, draws = Sampler(range(count), seed, True, 3 * count), []
    while taken := take(sampler, step):
        draws += taken
    assert [d.group for d in draws] == list(range(3 * count))
    for epoch in range(3):
        assert sorted(d.prompt for d in draws if d.epoch == epoch) == list(range(count))
    assert draws == take(Sampler(range(count), seed, True, 3 * count), 999)


def test_order():
    def order(seed, shuffle):
        return [d.prompt for d in take(Sampler(range(20), seed, shuffle, 40), 40)]

    assert order(0, False) == [*range(20)] * 2
    assert order(0, True)[:20] != order(0, True)[20:]
    assert order(0, True) != order(1, True)


def test_an_epoch_can_leave_out_its_last_prompts():
    draws = take(Sampler(range(5), 0, False, 8, per_epoch=4), 99)
    assert [(d.epoch, d.prompt) for d in draws] == [(e, p) for e in (0, 1) for p in range(4)]
