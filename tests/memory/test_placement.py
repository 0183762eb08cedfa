"""Plans for split and asynchronous runs."""

import json
import shlex
from contextlib import suppress
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megarl.cluster.layout import Layout
from megarl.errors import InputError
from megarl.memory import cost
from megarl.memory.footprint import total
from megarl.memory.hardware import GIB
from megarl.memory.parameters import parameters
from megarl.memory.placement import placements
from megarl.memory.plan import choose
from megarl.memory.startup import plan_on_gpus
from tests.memory.test_plan import QWEN_7B, cards, workload
from tests.support.models import QWEN_1_5B
from tests.support.processes import megarl, python

BATCH = ["rollout.prompts_per_step=16", "rollout.samples_per_prompt=8"]


def planned(*overrides, ranks=2, gib=80, spec=QWEN_1_5B):
    """As training does."""
    work = workload(*BATCH, *overrides, spec=spec)
    return plan_on_gpus(work, cards(ranks, gib), Layout.of(work.config, ranks))


def test_a_split_run_has_its_engines_on_their_own_gpus():
    split = ["rollout.gpus=2", "rollout.tp=2", "rollout.prompts_per_step=64"]
    plan = planned(*split, "memory.offload=none", ranks=3, gib=24)
    *trainers, engine = plan.gpu[0].values()
    count = parameters(QWEN_1_5B)
    assert {p["KV cache"] for p in trainers} == {0}
    assert max(p["weights"] for p in trainers) == 4 * count  # the actor and the reference
    assert (engine["weights"], engine["gradients"], engine["optimizer"]) == (count, 0, 0)
    assert total(engine) == pytest.approx(0.94 * 24 * GIB, abs=0.01 * GIB)
    chosen = plan.memory_settings()
    assert (chosen["kv_cache_gib"] * GIB, chosen["engine_sleep"]) == (engine["KV cache"], False)


@pytest.mark.parametrize(
    ("overrides", "samples"),
    [
        ("", 128),
        ("max_staleness=4", 256),
        ("max_staleness=4 samples_in_flight=300", 300),
        ("max_staleness=2 samples_in_flight=999", 384),
        ("max_staleness=4 samples_in_flight=1", 128),
    ],
)
def test_the_cache_holds_the_samples_in_flight(overrides, samples):
    plan = planned("rollout.gpus=2", *(f"rollout.{key}" for key in overrides.split()), gib=999)
    assert plan.setup.kv_bytes / (28_672 * (1024 + 8192 + 128)) == pytest.approx(samples / 2, 0.01)


def test_hosts_hold_the_engines_and_the_waiting_samples():
    near, far, stale = (
        planned(f"rollout.gpus={gpus}", f"rollout.max_staleness={k}", "memory.offload=none").host
        for gpus, k in ((3, 0), (22, 0), (3, 5))
    )
    assert far["engines"] == 2 * near["engines"] > 0  # six GPUs are left on the trainers' node
    assert stale["samples"] - near["samples"] == 5 * 128 * (1024 + 8192) * 16


def test_a_kept_cache_rules_out_sleep_and_the_refusal_says_so():
    stale = ["rollout.max_staleness=2"]
    assert planned(*stale, ranks=1, gib=24).setup.sleep
    assert not planned(*stale, "rollout.keep_kv_cache=true", ranks=1, gib=24).setup.sleep
    assert planned(*stale, ranks=1, gib=64, spec=QWEN_7B).fits
    with pytest.raises(InputError, match=r"(?s)can't sleep.*rollout.keep_kv_cache=false"):
        planned(*stale, "rollout.keep_kv_cache=true", ranks=1, gib=64, spec=QWEN_7B)


def test_the_steps_time_follows_the_stated_model():
    def times(*overrides):
        plan = planned(*overrides, gib=999)
        generating = cost.generation(plan.setup, plan.setup.work.stages[0]).seconds
        return generating, plan.training[0].seconds, plan.elapsed - cost.hand_over(plan.setup)[0]

    for summed in (["rollout.gpus=2"], ["rollout.max_staleness=3"]):
        generating, training, step = times(*summed)
        assert step == pytest.approx(generating + training)
    for engines, slower in ((1, 0), (32, 1)):
        found = times(f"rollout.gpus={engines}", "rollout.max_staleness=8", "algorithm.epochs=2")
        assert found[2] == pytest.approx(found[slower]) and found[slower] > found[1 - slower]
    # Four steps share the 8,192 token steps of the longest response.
    token_step = 2 * parameters(QWEN_1_5B) / (0.72 * 3350e9) + 28 * 35e-6
    kept = times("rollout.max_staleness=3", "rollout.keep_kv_cache=true")[0]
    assert times()[0] - kept == pytest.approx(8192 * 3 / 4 * token_step)
    assert times("rollout.max_staleness=3")[0] > kept


@settings(max_examples=8)
@given(
    st.sampled_from([QWEN_1_5B, QWEN_7B]),
    st.sampled_from([2, 4, 6, 8]),
    st.sampled_from([24, 80]),
    st.sampled_from([1, 4]),
    st.sampled_from([512, 16384]),
    st.sampled_from([{}, {"tp": 4}]),
)
def test_the_suggestion_is_the_best_of_every_split(spec, gpus, gib, k, tokens, fixed):
    given = [*BATCH, f"rollout.max_staleness={k}", f"rollout.max_response_tokens={tokens}"]
    given += [f"parallel.{axis}={size}" for axis, size in fixed.items()]
    each = []
    for engines in range(gpus):
        with suppress(InputError):
            work = workload(*given, f"rollout.gpus={engines}", spec=spec)
            each += placements(work, cards(gpus, gib), fixed)
    if fitting := sorted(plan.elapsed for plan in each if plan.fits):
        found = placements(workload(*given, spec=spec), cards(gpus, gib), fixed)
        assert [plan.elapsed for plan in found[:2]] == fitting[:2]
        assert {p.setup.layout.ranks + p.setup.layout.engine_gpus for p in found} == {gpus}


def test_a_layout_that_only_suits_a_split_is_not_blamed_for_a_lack_of_memory():
    work = workload(*BATCH, "rollout.max_staleness=2", "parallel.tp=4", spec=QWEN_7B)
    (plan,) = placements(work, cards(5, 12), {"tp": 4})
    assert (plan.fits, plan.setup.layout.engine_gpus) == (False, 1)
    with pytest.raises(InputError, match="multiple of 4"):
        placements(work, cards(3, 80), {"tp": 4})


def test_an_engine_that_is_too_large_is_named():
    work = workload("rollout.gpus=1", spec=QWEN_7B)
    hardware = replace(cards(8, 18), per_node=16)
    layout = Layout(8, tp=4, pp=2, sequence_parallel=True, engine_gpus=1)
    assert not choose(work, hardware, [layout]).fits
    with pytest.raises(InputError, match=r"An engine needs .* largest part is weights"):
        plan_on_gpus(work, hardware, layout)


def test_the_command_weighs_placements_and_its_choice_can_be_pasted(tmp_path):
    (tmp_path / "config.json").write_text(
        json.dumps(QWEN_7B.engine_config() | {"max_position_embeddings": 9999})
    )
    model = [f"model.path={tmp_path}/config.json", "--gpu-memory=80"]
    plan = ["plan", "large_groups", *model, "rollout.max_staleness=4", "--gpus=64"]
    done = python("-X", "importtime", "-m", "megarl", *plan)
    assert done.returncode == 0 and " torch" not in done.stderr
    assert "The fastest placement is" in done.stdout and "colocated" in done.stdout
    first, again = (
        json.loads(megarl(*plan, *more, "--json").stdout)
        for more in ([], shlex.split(done.stdout.splitlines()[-1]))
    )
    assert (first["stages"], first["settings"]) == (again["stages"], again["settings"])
    assert first["placements"][:1] == again["placements"] != first["placements"]
    assert "on 3 trainer rank(s)" in megarl("plan", "async_split", *model, "--gpus=8").stdout
    assert "leaves none" in megarl("plan", "async_split", *model, "--gpus=5", status=2).stderr
