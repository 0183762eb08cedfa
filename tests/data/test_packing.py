from dataclasses import replace
from itertools import groupby

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from megarl.data.packing import build_pack
from megarl.data.planning import bundle, deal, plan_packs
from megarl.data.sample import Summary, spans_of
from tests.support.models import make_samples, with_inserted_tokens

GROUPS = st.lists(st.tuples(st.integers(1, 9), st.lists(st.integers(1, 9), max_size=3)), max_size=4)


def test_five_samples_of_600_need_five_packs_of_1000():
    packs = plan_packs([600] * 5, [1.0] * 5, 1000)
    assert sorted(packs) == [[0], [1], [2], [3], [4]]


@given(st.lists(st.integers(1, 150)), st.integers(1, 120), st.integers(1, 3))
def test_a_plan_has_each_sample_once_within_the_budget(lengths, budget, multiple):
    packs = plan_packs(lengths, [float(n * n) for n in lengths], budget, multiple, fewest=2)
    assert sorted(i for pack in packs for i in pack) == list(range(len(lengths)))
    assert all(len(pack) == 1 or sum(lengths[i] for i in pack) <= budget for pack in packs)
    assert len(packs) >= 2 and len(packs) % multiple == 0


@given(st.lists(st.integers(1, 150)), st.integers(1, 7))
def test_dealing_many_at_once_gives_the_loads_of_dealing_one_by_one(lengths, ranks):
    costs = np.array(lengths, float) ** 3
    loads = np.zeros(ranks)
    for cost in sorted(costs, reverse=True):
        loads[loads.argmin()] += cost
    assert sorted(np.bincount(deal(costs, ranks), costs, ranks)) == sorted(loads)


def test_a_pack_by_hand_where_eos_is_also_the_padding():
    stopped, cut = make_samples([(2, [4]), (1, [2])])
    stopped.prompt_ids, stopped.response_ids = np.array([7, 8]), np.array([4, 5, 6, 0])
    cut.prompt_ids, cut.response_ids = np.array([9]), np.array([2, 3])
    pack = build_pack([[stopped], [cut]], {}, multiple=8)
    assert pack.tokens.tolist() == [7, 8, 4, 5, 6, 9, 2, 0]
    assert pack.positions.tolist() == [0, 1, 2, 3, 4, 0, 1, 0]
    assert pack.bounds.tolist() == [0, 5, 7, 8]
    assert pack.rows.tolist() == [1, 2, 3, 4, 5, 6]
    assert pack.targets.tolist() == [4, 5, 6, 0, 2, 3]


@given(GROUPS, st.integers(1, 4), st.integers(1, 3))
def test_context_ranks_share_the_rows_evenly_and_keep_their_columns(groups, cp, multiple):
    samples = make_samples(groups)
    bundles = [list(run) for _, run in groupby(samples, lambda s: s.key.group)]
    targets = np.array([token for s in samples for token in s.response_ids], np.float32)
    columns = {"target": targets, "index": np.arange(len(targets))}
    packs = [build_pack(bundles, columns, cp, rank, multiple) for rank in range(cp)]
    assert sorted(i for p in packs for i in p.columns["index"]) == list(range(len(targets)))
    for pack in packs:
        assert len(pack.tokens) * cp == pack.bounds[-1] > 0 == len(pack.tokens) % multiple
        assert pack.targets.tolist() == pack.columns["target"].tolist()
        assert abs(len(pack.rows) - len(targets) / cp) <= len(samples)


def test_a_shared_prompt_by_hand():
    first, second = make_samples([(3, [2, 3])])
    first.prompt_ids = second.prompt_ids = np.array([7, 8, 9])
    first.response_ids, second.response_ids = np.array([1, 2]), np.array([3, 4, 5])
    pack = build_pack([[first, second]], {})
    assert pack.tokens.tolist() == [7, 8, 9, 1, 9, 3, 4]
    assert pack.positions.tolist() == [0, 1, 2, 3, 2, 3, 4]
    assert (pack.bounds.tolist(), pack.key_bounds.tolist()) == ([0, 4, 7], [0, 4, 9])
    assert pack.keys.tolist() == [0, 1, 2, 3, 0, 1, 4, 5, 6]
    assert pack.rows.tolist() == [2, 3, 4, 5, 6]


def test_inserted_tokens_are_read_and_have_no_row():
    (sample,) = make_samples([(2, [6])])
    sample.prompt_ids = np.array([7, 8])
    sample.response_ids = np.array([1, 2, 3, 4, 5, 6])
    sample.spans = spans_of([1, 0, 0, 1, 1, 0])
    assert sample.spans.tolist() == [[0, 1], [3, 5]]
    pack = build_pack([[sample]], {})
    assert pack.tokens.tolist() == [7, 8, 1, 2, 3, 4, 5]
    assert pack.rows.tolist() == [1, 4, 5]
    assert pack.targets.tolist() == [1, 4, 5]
    summary = Summary.of(sample)
    assert (summary.response_tokens, summary.tokens) == (3, 8)


@given(GROUPS, st.integers(1, 30))
def test_bundles_go_by_the_prompt_itself_and_fit(groups, limit):
    samples = with_inserted_tokens(make_samples(groups))
    batch = [replace(Summary.of(s), key=(0, i)) for i, s in enumerate(samples)]  # one group
    bundles = bundle(batch, limit)
    assert sorted(i for b in bundles for i in b.members) == list(range(len(samples)))
    for b in bundles:
        members = [samples[i] for i in b.members]
        assert len({s.prompt_ids.tobytes() for s in members}) == 1
        assert len(build_pack([members], {}).tokens) <= b.length
        assert b.length <= limit or len(members) == 1
