"""The diagnosis, the flags and the comparison, on runs whose answers are worked out by hand."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megarl.config.load import load_config
from megarl.report.bottleneck import find_bottleneck
from megarl.report.compare import compare
from megarl.report.health import CLIPPED, CUT, ENTROPY, EQUAL, GAP, KLS, flags
from megarl.report.page import page
from megarl.report.step import mean_step
from megarl.report.summary import Findings, comparison_text, verdict
from tests.report.written import step, write_run

SPLIT, AHEAD = "rollout.gpus=2", "rollout.max_staleness=1"
CORRECTED = "rollout.max_staleness=2 algorithm.importance.level=token"
STALE_GAP = "staleness/logprob_gap"
SKIPPED = "perf/skipped_token_ratio"
# Of a 100 s step: its times, its settings, the cause, the advice, and the step after that.
CASES = {
    # Four workers need 20 s for the queue of 80, of which generation hides 10.
    "reward": (
        step(gen=20, reward=70, train=10, work=80, queued=80, queued_wait=70),
        *([], "reward", "reward.workers=4", 40),
    ),
    # Two workers already keep up with generation.
    "reward, nearly hidden": (
        step(gen=35, reward=36, train=29, work=70, queued=70, queued_wait=36),
        *([], "reward", "reward.workers=2", 65),
    ),
    # An async reward: the step's 128 calls go in two rounds, and no longer in eight.
    "async reward": (
        step(gen=10, reward=80, train=10, queued=90, queued_wait=80),
        *(["reward.calls_in_flight=16"], "reward", "reward.calls_in_flight=64", 40),
    ),
    # No queue, so no use for workers. Going on meanwhile leaves the 60 s of scoring.
    "one slow reward": (
        step(gen=20, reward=60, train=20, work=60),
        *([], "reward", CORRECTED, 60),
    ),
    # Idle workers don't shorten it: its group still has to come round within three steps.
    "one very slow reward": (
        step(gen=5, reward=90, train=5, work=90, **{"perf/reward_workers": 15}),
        *([], "reward", CORRECTED, round(100 / 3, 9)),
    ),
    "engines": (step(gen=70, tail=10, train=20, sync=10), [], "engines", "--nproc=2", 60),
    "tail": (
        step(gen=80, tail=50, train=20),
        *([], "longest response", CORRECTED, 50),
    ),
    # Neither the tail nor the engines' work alone is as long as training.
    "tail, as in a real run": (
        step(gen=62, tail=30, train=38),
        *([], "longest response", CORRECTED, 70),
    ),
    "tail, with top-p": (
        step(gen=80, tail=50, train=20),
        *(["rollout.top_p=0.9"], "longest response", CORRECTED.replace("token", "none"), 50),
    ),
    "tail, with the engine's log-probs": (
        step(gen=80, tail=50, train=20),
        *(["algorithm.old_logprobs=engine"], "longest response", "rollout.max_staleness=2", 50),
    ),
    # The longest response needs 90 s of engine time, over three steps.
    "all tail": (
        step(gen=90, tail=85, train=10),
        *([], "longest response", CORRECTED, 40),
    ),
    "trainer": (step(gen=20, train=70, sync=10), [], "trainer", "--nproc=2", 55),
    # The plan chooses `full` only where nothing else fits.
    "recompute": (step(gen=20, train=80), ["memory.recompute=full"], "trainer", "--nproc=2", 50),
    "old log-probs": (
        step(gen=20, train=60, old=20),
        *([], "trainer", "algorithm.old_logprobs=engine", 80),
    ),
    # The only update's pass stays, because the advantages need it.
    "old log-probs for a KL in the reward": (
        step(gen=20, train=60, old=20),
        *(["algorithm.kl.coef=0.1", "algorithm.kl.placement=reward"], "trainer", "--nproc=2", 50),
    ),
    "saves by the clock": (
        step(gen=10, train=10, save_checkpoint=80),
        *(["run.save_minutes=1"], "overhead", "run.save_minutes=4", 40),
    ),
    "saves by both": (
        step(gen=10, train=10, save_checkpoint=80),
        ["run.save_every=1", "run.save_minutes=1"],
        *("overhead", "run.save_every=4 run.save_minutes=4", 40),
    ),
    "split saves": (
        step(busy=10, train=20, save_checkpoint=80),
        *([SPLIT, AHEAD, "run.save_every=1"], "overhead", "run.save_every=4", 40),
    ),
    "split sync": (
        step(gen=10, busy=20, train=10, sync=80),
        *([SPLIT, AHEAD], "overhead", "rollout.prompts_per_step=32", 60),
    ),
    "larger steps than dynamic sampling can fill": (
        step(gen=10, train=10, sync=80),
        *(["algorithm.name=dapo", "algorithm.dynamic_sampling.prompts_per_round=2"], "overhead"),
        *(None, None),
    ),
    "saves": (
        step(gen=10, train=10, save_checkpoint=80),
        *(["run.save_every=1"], "overhead", "run.save_every=4", 40),
    ),
    "replay": (step(gen=60, train=40), ["rollout.replay=x"], "overhead", None, None),
    # Side by side, the step is the engines' 55 s and the hand-over.
    "taking turns": (
        step(gen=55, busy=55, train=40, sync=5),
        *([SPLIT], "staleness bound", CORRECTED.replace("2", "1"), 60),
    ),
    "bound": (
        step(gen=70, busy=100, tail=65, train=30),
        *([SPLIT, AHEAD], "staleness bound", "rollout.max_staleness=3", 50),
    ),
    "too few in flight": (
        step(gen=70, busy=100, tail=65, train=30),
        [SPLIT, AHEAD, "rollout.samples_in_flight=8"],
        *("staleness bound", "rollout.samples_in_flight=256", 50),
    ),
    # Halved engines would take 50 s, but then the trainer is the limit.
    "split engines": (
        step(gen=40, busy=100, train=60),
        *([SPLIT, AHEAD], "engines", "rollout.gpus=4", 60),
    ),
    "split trainer": (step(busy=70, train=100), [SPLIT, AHEAD], "trainer", "--nproc=2", 70),
    "split reward": (
        step(gen=30, reward=40, busy=20, train=30, work=100, queued=100, queued_wait=40),
        *([SPLIT, AHEAD], "reward", "reward.workers=4", 30),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_cause_the_setting_and_the_gain(name, tmp_path):
    times, overrides, cause, setting, seconds = CASES[name]
    found = Findings.of(write_run(tmp_path, [times] * 4, *overrides))
    assert (found.step.total, found.cause) == (100, cause)
    advice = found.advice
    assert (advice and advice.setting, advice and round(advice.seconds, 9)) == (setting, seconds)
    assert name != "split engines" or "the limit is the trainer" in found.as_text()
    learns = any(
        word in str(setting) for word in ("staleness", "old_logprobs", "samples_in", "prompts")
    )
    assert ("It changes learning" in found.as_text()) == learns
    assert ("nothing corrects" in found.as_text()) == ("top-p" in name)
    assert name != "recompute" or found.changes[1].seconds == 80
    for change in found.changes:  # the recipe and the run's own config accept each, alike
        if "--nproc" not in change.setting:
            again = load_config(str(tmp_path / "config.yaml"), change.setting.split())
            assert again == load_config("tiny", [*overrides, *change.setting.split()])


@pytest.mark.parametrize(("tail", "offered"), [(25, True), (10, False)])
def test_advice_that_needs_gpus_comes_with_a_good_change_that_needs_none(tail, offered, tmp_path):
    text = Findings.of(write_run(tmp_path, [step(gen=40, tail=tail, train=60)] * 4)).as_text()
    assert "Change: --nproc=2" in text
    assert (f"On the same GPUs, {CORRECTED} should give {100 - tail} s" in text) == offered


@pytest.mark.parametrize(("running", "seconds"), [(128, 80), (384, 70), (0.001, 100)])
def test_more_gpus_only_shorten_the_part_of_a_token_step_that_grows_with_the_batch(
    running, seconds, tmp_path
):
    """With 128 samples on a replica, half of 80 s is fixed. With 384, a quarter."""
    picture = {"spans": [["gen", 0, 80]], "flow": [[80, running, 0, 0], [20, 0, 0, 0]]}
    run = write_run(tmp_path, [step(gen=80, log=20)] * 3, "rollout.engine=vllm", **picture)
    advice = Findings.of(run).advice
    assert (advice.seconds if advice else 100) == pytest.approx(seconds)


def test_a_sync_that_waits_for_a_replicas_round_is_a_wait_for_engines(tmp_path):
    """The sync itself takes 2 s, so the engines have 98 s of work to halve."""
    steps = [step(gen=200, train=10, sync=2), *[step(busy=100, train=10, sync=90)] * 3]
    found = Findings.of(write_run(tmp_path, steps, SPLIT, AHEAD))
    assert (found.step.engine_wait, found.step.handover) == (88, 2)
    assert (found.advice.setting, found.advice.seconds) == ("rollout.gpus=4", 51)


@pytest.mark.parametrize(
    ("seconds", "overrides", "options", "expected"),
    [
        ([9, 2, 4], [], {}, 3),
        ([9], [], {}, 9),
        ([9, 2, 9, 4], [], {"launches": {1: "a", 3: "a"}}, 3),
        ([9, 2, 9, 4], [], {"launches": {1: "a", 3: "other settings"}}, 4),
        ([9, 9, 2, 4, 1], [AHEAD], {"planned": 5}, 3),
        ([9, 2, 9], ["run.profile=[3]"], {}, 2),
        ([9] * 100 + [2] * 200, [], {}, 2),
    ],
)
def test_only_steady_steps_count(seconds, overrides, options, expected, tmp_path):
    run = write_run(tmp_path, [step(train=x) for x in seconds], *overrides, **options)
    assert Findings.of(run).step.total == expected


def test_validation_is_left_out_with_the_head_start_that_it_gives(tmp_path):
    steps = [*[step(gen=4, train=1)] * 3, step(gen=4, train=1, testing=50), step(gen=0, train=1)]
    assert Findings.of(write_run(tmp_path, steps[:4])).step.total == 5
    found = Findings.of(write_run(tmp_path, steps, AHEAD))
    assert found.step.total == 5
    assert "Validation took 70% of the run. run.eval_every=40 would save 53%" in found.as_text()


HEALTHY = {
    CUT: lambda t: 0.3 - 0.2 * t,
    CLIPPED: lambda t: 0.01,
    ENTROPY: lambda t: 1 - 0.5 * t,
    KLS[0]: lambda t: 0.8 * t,
    GAP: lambda t: 0.02 + 0.3 * (t == 1),  # one spike is no trend
    EQUAL: lambda t: 0.4,
    "critic/score/mean": lambda t: 0.2 + 0.4 * t,
    "critic/score/min": lambda t: 0,
    "critic/score/max": lambda t: 1,
}


@pytest.mark.parametrize(
    ("planted", "expected"),
    [
        ({}, []),
        ({CUT: lambda t: 0.05 + 0.3 * t}, ["rising clipped share"]),
        ({CUT: lambda t: abs(t - 0.5)}, ["rising clipped share"]),
        ({CUT: lambda t: 0.6 * min(t, 0.5), "response_length/limit": lambda t: 4 + (t > 0.5)}, []),
        ({CLIPPED: lambda t: 0.2 * t}, ["rising clipped share"]),
        ({ENTROPY: lambda t: 0.01**t}, []),  # the reward still climbs
        ({ENTROPY: lambda t: 0.01**t, "critic/score/mean": lambda t: 0.3}, ["collapsing entropy"]),
        ({ENTROPY: lambda t: 0.01**t, "critic/score/mean": lambda t: min(2 * t, 1)}, []),
        # Dynamic sampling keeps the groups that are half right, however good the model is.
        (
            {ENTROPY: lambda t: 0.01**t, "critic/score/mean": lambda t: 0.5}
            | {"train/unfiltered_score": lambda t: 0.8 * t},
            [],
        ),
        (
            {ENTROPY: lambda t: max(1 - 12 * t, 0.1), "critic/score/mean": lambda t: 0.3},
            ["collapsing entropy"],
        ),
        ({KLS[0]: lambda t: 0.001 * 1000**t}, ["runaway KL"]),
        ({KLS[0]: lambda t: None if t > 0.8 else 0.01}, ["runaway KL"]),
        (dict.fromkeys((CUT, EQUAL, "critic/score/min"), lambda t: None if t > 0.8 else 0.1), []),
        ({GAP: lambda t: 0.02 + 0.06 * t}, ["growing log-prob gap"]),
        # The few samples that such steps compute show no growth, and are no baseline for one.
        ({GAP: lambda t: 0.02 + 0.06 * t, SKIPPED: lambda t: 0.9 * (t > 0.3)}, []),
        ({GAP: lambda t: 0.005 if t < 0.2 else 0.03, SKIPPED: lambda t: 0.9 * (t < 0.2)}, []),
        ({GAP: lambda t: 0.02 + t, SKIPPED: lambda t: 0.9}, ["growing log-prob gap"]),
        ({STALE_GAP: lambda t: 0.04 + 0.3 * t}, ["growing log-prob gap"]),
        ({STALE_GAP: lambda t: 0.3 - 0.1 * t}, []),
        ({STALE_GAP: lambda t: 0.01 * t}, []),  # as the learning rate warms up
        ({EQUAL: lambda t: 0.4 + 0.5 * t}, ["equal rewards"]),
        ({"train/informative_ratio": lambda t: 0.2}, ["equal rewards"]),
    ],
)
def test_flags_fire_on_planted_curves_alone(planted, expected, tmp_path):
    curves = HEALTHY | planted
    steps = [step(train=1, **{tag: f(n / 50) for tag, f in curves.items()}) for n in range(1, 51)]
    assert [flag.name for flag in flags(write_run(tmp_path, steps))] == expected


STAGES = "[{tokens: 4}, {tokens: 8, from_step: 13, reset_reference: true}]"


@pytest.mark.parametrize(
    ("tag", "values", "setting"),
    [
        # The first steps take the shortest responses, and the last ones are left the longest.
        (CUT, [0] * 4 + [0.3] * 20, "rollout.max_staleness=4"),
        (CUT, [0.3] * 20 + [0.6] * 4, "rollout.max_staleness=4"),
        (EQUAL, [0.9] * 24, "algorithm.name=ppo"),
        (EQUAL, [0.9] * 24, "algorithm.name=reinforce_pp"),
        (EQUAL, [0.9] * 24, "algorithm.advantage=batch_norm"),
        (KLS[0], [0.1] * 12 + [n / 30 for n in range(12)], f"rollout.max_response_tokens={STAGES}"),
    ],
)
def test_what_a_setting_explains_is_not_flagged(tag, values, setting, tmp_path):
    steps = [step(train=1, **{tag: x}) for x in values]
    assert flags(write_run(tmp_path, steps, planned=24))
    for n, record in enumerate(steps, 1):
        record["response_length/limit"] = 8 if n > 12 and STAGES in setting else 4
    assert not flags(write_run(tmp_path, steps, setting, planned=24))


def test_the_noise_of_small_steps_is_no_rising_share(tmp_path):
    """Of 32 responses, the medians rise by 5, and neighbours differ by 4."""
    cut = [21, 25, 22, 26, 23, 20, 27, 24, 28, 23, 28, 27]
    assert not flags(write_run(tmp_path, [step(train=1, **{CUT: n / 32}) for n in cut]))


def routed(imbalance, replayed=1.0, **rerouted):
    tags = {"load_imbalance": imbalance, "replayed_ratio": replayed, **rerouted}
    return step(train=1, **{f"experts/{name}": value for name, value in tags.items()})


def test_experts_are_shown_by_their_newest_steps(tmp_path):
    early = [routed(2.0, rerouted_ratio=0.5)] * 5
    late = [routed(2.0, rerouted_ratio=0.04), routed(2.5, 0.5, rerouted_ratio=0.06)] * 5
    findings = Findings.of(write_run(tmp_path, early + late))
    assert findings.as_json()["experts"] == pytest.approx(
        {"load_imbalance": 2.25, "replayed_ratio": 0.75, "rerouted_ratio": 0.05}
    )
    html = page([findings], None)
    for text in (findings.as_text(), html):
        assert "2.25× the mean load. 75% of tokens are replayed" in text
        assert "In a layer, the trainer would have routed 5.0% of those otherwise" in text
    assert "experts/load_imbalance" in html and "experts/rerouted_ratio" in html
    assert not findings.flags


def test_experts_without_replay_and_a_dense_model_claim_no_share(tmp_path):
    steps = [routed(1 + n / 10, replayed=0) for n in range(20)]
    findings = Findings.of(write_run(tmp_path, steps))
    assert "No routes are replayed" in findings.as_text()
    assert [flag.name for flag in findings.flags] == ["growing load imbalance"]
    dense = Findings.of(write_run(tmp_path, [step(train=1)]))
    assert dense.as_json()["experts"] is None and "Experts:" not in dense.as_text()


def test_a_curve_that_the_run_lacks_gets_no_all_clear(tmp_path):
    steps = [step(train=1, **{tag: 0.01 for tag in (CUT, ENTROPY, GAP)})] * 10
    assert Findings.of(write_run(tmp_path, steps)).all_clear() == (
        "No flag on clipping, entropy, the log-prob gap. Not measured: KL, equal rewards."
    )


SIZES = {"generated": 80, "trained": 120, "prompt_length/mean": 5, "response_length/mean": 10}


@pytest.mark.parametrize("overrides", [[], [SPLIT, AHEAD]])
def test_more_of_the_same_steps_is_all_work(overrides, tmp_path):
    one = step(gen=2, busy=3, reward=9, train=3, sync=1, **SIZES)
    found = compare(*(write_run(tmp_path / str(n), [one] * n, *overrides) for n in (2, 6)))
    assert (found.total("work"), found.total("speed")) == pytest.approx((60, 0))


def test_noise_is_not_taken_for_an_updates_fixed_time(tmp_path):
    """Tokens vary by 5% and times by 20%, which says nothing of a step without tokens."""
    steps = [step(train=t, trained=n) for t in (8, 12, 10) for n in (950, 1050)]
    run = write_run(tmp_path, steps)
    assert "counts as 0." in compare(run, run).note


def test_the_verdict_names_a_part_that_points_the_same_way(tmp_path):
    a = write_run(tmp_path / "a", [step(gen=10, train=1, testing=1, **SIZES)])
    b = write_run(tmp_path / "b", [step(gen=1, train=9, testing=8, **SIZES)], "run.name=x\nFlag")
    found = compare(a, b)
    assert verdict(found).endswith(
        "+7 s from validation. The largest part: time to train on a token."
    )
    assert comparison_text(found).endswith('run.name: null -> "x\\nFlag"')


def test_a_difference_by_hand(tmp_path):
    """B generates twice the tokens at 3 ms for 2, and hides a third of that behind training:
    on average the engines take 24 s, and 5/6 of their time is waited for.

    Training costs 1 ms a token and 0.5 s an update in both, and B takes 8 updates for A's 2.
    """

    def run(name, times, updates, cost, waited, *overrides):
        steps = [
            step(gen=waited * n, busy=cost * n, train=n / 1000 + updates / 2, sync=1, trained=n)
            | {"perf/generated_tokens": n, "training/updates": updates}
            for n in (times * n for n in (1000, 500, 1500, 800, 1200, 1000))
        ]
        return write_run(tmp_path / name, steps, *overrides)

    a = run("a", 1, 2, 0.002, 0.002)
    found = compare(a, run("b", 2, 8, 0.003, 0.002, SPLIT, "model.path=base", "run.dir=b"))
    assert found.seconds == pytest.approx((30, 66))
    parts = {part.name: part.seconds for part in found.parts if abs(part.seconds) > 1e-9}
    assert parts == pytest.approx(
        {
            "tokens generated": 6000 * 0.0025 * 5 / 6,
            "tokens trained": 6,
            "updates": 18,
            "time to generate a token": 9000 * 0.001 * 5 / 6,
            "generation that is waited for": -24 / 3,
        }
    )
    assert found.settings == {"model.path": ("builtin:tiny", "base"), "rollout.gpus": (0, 2)}
    assert "counts as 500 tokens" in found.note


_TIMES = dict.fromkeys(("gen", "busy", "reward", "old", "testing", "log"), st.integers(0, 99))
_TIMES |= dict.fromkeys(("generated", "trained", "training/updates"), st.integers(0, 9))
_STEPS = st.lists(st.fixed_dictionaries(_TIMES | {"train": st.floats(0.01, 99)}), min_size=1)
_RUNS = st.tuples(_STEPS, st.sampled_from([SPLIT, AHEAD, "rollout.replay=x"]))


@settings(max_examples=10)
@given(_RUNS, _RUNS)
def test_the_parts_sum_to_the_difference_either_way_round(tmp_path_factory, first, second):
    a, b = (
        write_run(tmp_path_factory.mktemp("run"), [step(**s) for s in steps], override)
        for steps, override in (first, second)
    )
    totals = [sum(step(**s)["timing_s/step"] for s in steps) for steps, _ in (first, second)]
    there, back = compare(a, b), compare(b, a)
    assert sum(p.seconds for p in there.parts) == pytest.approx(totals[1] - totals[0], abs=1e-6)
    assert there.total("work") == pytest.approx(-back.total("work"), abs=1e-6)


@pytest.mark.parametrize(("in_tools", "cause"), [(60, "tools"), (20, "longest response")])
def test_a_slow_tool_is_named(in_tools, cause, tmp_path):
    tags = {
        "timing_s/agent_loop/slowest/tool_calls": in_tools,
        "timing_s/agent_loop/slowest/generate_sequences": 80 - in_tools,
        "tools/seconds/add": 0.1,
        "tools/seconds/search": 9,
    }
    run = write_run(tmp_path, [step(gen=80, tail=50, train=20, **tags)] * 4)
    found = find_bottleneck(mean_step(run))
    assert found.name == cause
    assert ("75% of their time" in found.evidence and "search" in found.evidence) == (in_tools > 40)
