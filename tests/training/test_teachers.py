"""An update with teachers of other widths, families and vocabularies equals float64's."""

from collections import defaultdict

import pytest

from megarl.config.algorithm import Algorithm
from megarl.config.teacher import Teacher
from megarl.data.summaries import summarise
from tests.support.models import make_samples, with_inserted_tokens, write_model
from tests.support.processes import on_ranks
from tests.support.teachers import megarl_distillation, plain_distillation
from tests.support.training import assert_same_update, nudged, stack

SAMPLES = with_inserted_tokens(make_samples([(5, [1, 17, 8]), (1, [30, 2]), (12, [9, 21])]))
for sample in SAMPLES:
    sample.data_source = "code" if sample.key == (1, 0) else "math"  # one rank has none
    if sample.key.group == 2:  # with no advantage, these still learn from the teacher
        sample.reward = 1.0

TEACHERS = {  # the actor is 48 wide, with 2 layers and 101 ids
    "wide": {"model_type": "qwen3", "hidden_size": 80, "num_hidden_layers": 4, "vocab_size": 128},
    "short": {"model_type": "granite", "hidden_size": 32, "vocab_size": 90}
    | {"logits_scaling": 0.5, "tie_word_embeddings": True},
    "experts": {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}
    | {"num_hidden_layers": 4},
}
DISTILL = {"name": "distill"}
GRPO = {"kl": {"coef": 0.3}}
BOTH = {"path": "wide", "by_source": {"code": "short"}}
SPARSE = {"path": "wide", "by_source": {"code": "experts"}}
CASES = {
    "reverse": (DISTILL, {"path": "wide"}),
    "forward": (DISTILL, {"path": "short", "loss": "forward_kl"}),
    "by source, beside GRPO": (GRPO, BOTH | {"coef": 0.5}),
    "forward by source": ({}, BOTH | {"loss": "forward_kl", "max_loss": 3.0}),
    "k1 by source": (DISTILL, BOTH | {"loss": "k1", "placement": "advantage", "max_loss": 1.0}),
    "k2": (DISTILL, {"path": "wide", "loss": "k2"}),
    "k3 beside GRPO": (GRPO, {"path": "wide", "loss": "k3", "coef": 2.0}),
    "a sparse teacher by source": (DISTILL, SPARSE),
    "k3 by source": (DISTILL, SPARSE | {"loss": "k3"}),
    "abs": (DISTILL, {"path": "wide", "loss": "abs"}),
}
IN_LAYOUTS = ("by source, beside GRPO", "forward by source", "k1 by source")


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    """A function from a case's name to the arguments of both updates."""
    root = tmp_path_factory.mktemp("teachers")
    actor = write_model(root / "actor")
    older = nudged(actor, root / "older", 0.1)
    paths = {name: str(write_model(root / name, 1, **fields)) for name, fields in TEACHERS.items()}

    def arguments(name):
        algorithm, teacher = CASES[name]
        by_source = {source: paths[x] for source, x in teacher.get("by_source", {}).items()}
        teacher = teacher | {"path": paths[teacher["path"]], "by_source": by_source}
        models = {"actor": actor, "older": older}
        return models | {"samples": SAMPLES, "algorithm": algorithm, "teacher": teacher}

    return arguments


@pytest.mark.parametrize("name", CASES)
def test_on_one_rank(world, case, name):
    assert_same_update(megarl_distillation(world, **case(name)), plain_distillation(**case(name)))


@pytest.mark.parametrize("name", ["forward by source", "k1 by source"])
def test_a_teacher_reads_only_its_own_samples(world, case, name, monkeypatch):
    from megarl.training.network import Network

    run = Network.run
    rows = defaultdict(list)  # of each pack that a model reads, by that model's width

    def counted(network, modules, packs, *rest):
        rows[network.spec.hidden] += [len(pack.rows) for pack in packs]
        run(network, modules, packs, *rest)

    monkeypatch.setattr(Network, "run", counted)
    megarl_distillation(world, **case(name))
    for source, width in {"math": 80, "code": 32}.items():
        own = sum(len(sample.logprobs) for sample in SAMPLES if sample.data_source == source)
        assert sum(rows[width]) == 2 * own  # once for the update, and once as in validation


def test_packs_that_are_split_for_memory_keep_their_teacher_and_alignment(world, case):
    with stack(world, case("reverse")["actor"]) as s:
        from megarl.training.packer import Packer
        from megarl.training.recovery import Recovery

        packer = Packer(s.spec, s.groups, Algorithm(), 999, teacher=Teacher(**BOTH), alignment=16)
        (update,) = packer(SAMPLES, summarise(SAMPLES, world), None).updates
        recovery = Recovery(s.load())
        recovery.limit = 32
        recovery.run(update, lambda: None)
    assert len(update.packs) > 2
    for pack, samples in zip(update.packs, update.samples, strict=True):
        assert len(pack.tokens) % 16 == 0
        roles = {"teacher_2" if sample.data_source == "code" else "teacher" for sample in samples}
        assert roles == {pack.teacher}


@pytest.mark.slow
def test_on_vocabulary_shards_in_stages_and_over_context(case, tmp_path):
    layouts = [{"tp": 2, "sequence_parallel": True}, {"pp": 2}, {"cp": 2}, {}]
    cases = {
        (name, number): (megarl_distillation, case(name) | axes)
        for name in IN_LAYOUTS
        for number, axes in enumerate(layouts)
    }
    expected = {name: plain_distillation(**case(name)) for name in IN_LAYOUTS}

    # Ranks that exchange tokens, and interleaved stages, constrain each teacher's count of packs.
    actor = write_model(tmp_path / "actor", **TEACHERS["experts"])
    deep = {"actor": actor, "older": nudged(actor, tmp_path / "older", 0.1)}
    for name in ("a sparse teacher by source", "k3 by source"):
        expected[name] = plain_distillation(**case(name) | deep)
        for number, axes in enumerate([{"ep": 2}, {"pp": 2, "vpp": 2}]):
            cases[name, number] = (megarl_distillation, case(name) | deep | axes)
    for (name, _), results in on_ranks(2, cases, tmp_path).items():
        assert_same_update(results[0], expected[name])
