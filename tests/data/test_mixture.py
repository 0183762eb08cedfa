from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megarl.config.load import load_config
from megarl.data.mixture import Mixture
from megarl.errors import InputError


def test_a_mixture_by_hand():
    mixture = Mixture([4, 5, 2], [3, 0, 1], seed=0, shuffle=False)
    assert [mixture.row_at(i) for i in range(12)] == [0, 1, 9, 2, 3, 0, 10, 1, 2, 3, 9, 0]


@given(st.lists(st.sampled_from([0.1, 0.25, 1.0, 3.0, 7.0]), min_size=1, max_size=5))
def test_any_place_is_found_without_those_before_it(weights):
    size = 60
    times = [
        (Fraction(2 * draw + 1) / Fraction(str(weight)), file * size + draw)
        for file, weight in enumerate(weights)
        for draw in range(size)
    ]
    mixture = Mixture([size] * len(weights), weights, seed=0, shuffle=False)
    assert [mixture.row_at(i) for i in range(size)] == [row for _, row in sorted(times)[:size]]


def test_each_file_is_used_up_before_it_repeats_in_a_new_order():
    def rows(seed, places):
        mixture = Mixture([30, 10], [1, 1], seed, shuffle=True)
        return [mixture.row_at(place) for place in places]

    drawn = rows(0, range(60))
    assert sorted(drawn[::2]) == list(range(30))
    passes = [tuple(drawn[start + 1 : start + 20 : 2]) for start in (0, 20, 40)]
    assert all(sorted(each) == list(range(30, 40)) for each in passes) and len(set(passes)) == 3
    assert rows(0, range(59, -1, -1)) == drawn[::-1] != rows(1, range(59, -1, -1))


@pytest.mark.parametrize(
    ("weights", "message"),
    [("[1]", "one for each"), ("[0, 0]", "all 0"), ("[1, -1]", "greater than or equal to 0")],
)
def test_bad_weights_are_refused(weights, message):
    with pytest.raises(InputError, match=message):
        load_config("tiny", ["data.train=[a.jsonl, b.jsonl]", f"data.weights={weights}"])
