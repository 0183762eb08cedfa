from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megarl.cluster.layout import Layout
from megarl.models.ownership import Place, held, owned
from megarl.models.table import tensor_shapes, weight_table
from tests.support.models import make_spec


def labels(spec, tp, parameter):
    """For each rank, a label for each row of its shard."""
    table = weight_table(spec, Layout(tp=tp))
    (entry,) = (e for e in table if e.parameter.endswith(f"0.{parameter}.weight"))
    return [
        " ".join(
            f"{p.name.split('.')[-2][0]}{row}"
            for p in held(entry, Place(rank))
            for row in range(p.start, p.start + p.length)
        )
        for rank in range(tp)
    ]


@pytest.mark.parametrize(
    ("tp", "expected"),
    [
        (1, ["q0 q1 k0 v0 q2 q3 k1 v1"]),
        (2, ["q0 q1 k0 v0", "q2 q3 k1 v1"]),
        (4, ["q0 q1", "k0 v0", "q2 q3", "k1 v1"]),  # Megatron gathers these before attention
    ],
)
def test_fused_qkv_goes_by_kv_group(tp, expected):
    assert labels(make_spec(head_dim=1), tp, "self_attention.linear_qkv") == expected


def test_each_rank_has_its_gate_rows_then_its_up_rows():
    assert labels(make_spec(ffn=4), 2, "mlp.linear_fc1") == ["g0 g1 u0 u1", "g2 g3 u2 u3"]


SIZES = st.sampled_from([1, 2, 4, 8])


@given(SIZES, SIZES, st.integers(64, 99))
def test_the_ranks_own_every_slice_once(tp, kv_heads, vocab):
    spec = make_spec(heads=8, kv_heads=kv_heads, vocab=vocab, qkv_bias=True, qk_norm=True)
    shapes = tensor_shapes(spec)
    found = Counter()
    expected = Counter()
    for entry in weight_table(spec, Layout(tp=tp)):
        for rank in range(tp):
            for piece in owned(entry, Place(rank)):
                found.update((piece.name, piece.start + i) for i in range(piece.length))
        for name in entry.shapes:
            expected.update((name, i) for i in range(shapes[name][entry.dim]))
    assert found == expected


def test_the_last_stage_holds_a_tied_embedding_and_the_first_owns_it():
    embedding = weight_table(make_spec(tied=True), Layout(tp=2))[0]
    second_half = [("model.embed_tokens.weight", 51, 50, 0, None)]
    assert held(embedding, Place(tp_rank=1, pp_rank=3)) == second_half
    assert owned(embedding, Place(tp_rank=1, pp_rank=3)) == []
    assert owned(embedding, Place(tp_rank=1, pp_rank=0)) == second_half
