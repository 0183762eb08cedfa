from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megarl.cluster.layout import Layout
from megarl.errors import InputError
from megarl.models.splits import check_layout
from tests.support.models import QWEN_1_5B

SIZES = st.sampled_from([1, 2, 3, 4, 8, 16, 32])


@pytest.mark.parametrize(
    ("layout", "cause", "fix"),
    [
        (Layout(8, tp=8), "12 attention heads", "parallel.tp=4 parallel.cp=2"),
        (Layout(3, tp=3), "2 KV heads", "parallel.tp=1 parallel.cp=3"),
        (Layout(16, cp=16), "an attention head for each rank", "parallel.pp=2 parallel.cp=8"),
        (Layout(16, pp=16, vpp=2), "needs 32 layers", "parallel.vpp=1"),
        (Layout(1, tp=2), "must be a multiple of 2", "parallel.tp=1"),
        (Layout(8, engine_tp=8), "rollout.tp=8 can't split", "Set rollout.tp to 1 or 2 or 4."),
        (Layout(6, engine_tp=4), "must divide the number of ranks", "Set rollout.tp to 1 or 2."),
        (Layout(1, engine_tp=8, engine_gpus=8), "rollout.tp=8 can't split", "to 1 or 2 or 4."),
    ],
)
def test_an_impossible_layout_is_refused_with_the_nearest(layout, cause, fix):
    with pytest.raises(InputError) as error:
        check_layout(layout, QWEN_1_5B)
    assert cause in str(error.value)
    assert fix in str(error.value)


def test_engines_on_their_own_gpus_need_not_divide_the_trainers():
    check_layout(Layout(3, engine_tp=2, engine_gpus=2), QWEN_1_5B)
    with pytest.raises(InputError, match="must divide"):
        check_layout(Layout(3, engine_tp=2), QWEN_1_5B)


@given(SIZES, SIZES, SIZES, SIZES)
def test_every_suggestion_works(ranks, tp, pp, cp):
    layout = Layout(ranks, tp, pp, 1, cp)
    try:
        check_layout(layout, QWEN_1_5B)
    except InputError as error:
        _, *suggestions = str(error).splitlines()
        assert suggestions
        for line in suggestions:
            pairs = (word.removeprefix("parallel.").split("=") for word in line.split())
            check_layout(replace(layout, **{axis: int(n) for axis, n in pairs}), QWEN_1_5B)
    else:
        assert layout.dp * tp * pp * cp == ranks


def test_spare_layers_go_to_the_first_chunks():
    assert Layout(3, pp=3).layers_by_chunk(28) == [10, 9, 9]
    assert Layout(2, pp=2, vpp=2).layers_by_chunk(6) == [2, 2, 1, 1]
