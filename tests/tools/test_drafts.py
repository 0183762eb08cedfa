"""The estimate of what drafts would gain."""

import pytest

from tools.bench_drafts import decode


def test_a_draft_is_accepted_up_to_its_first_wrong_token():
    # 1 has no draft. Then 2 3 4 5 is drafted and 2 3 accepted, beside the draw 9. 8 has no draft.
    decoded = decode([[([1, 2, 3, 4, 5, 6], [1, 2, 3, 9, 8])]], places=8)
    assert decoded.drafted_steps == [1, 3, 1]
    assert decoded.milliseconds == pytest.approx(3 * 2.18)


def test_a_response_is_not_drafted_from_what_its_twin_has_yet_to_sample():
    twins = [([0], [1, 2, 3, 4, 5])] * 2
    assert decode([twins], places=8).drafted_steps == [1] * 10
