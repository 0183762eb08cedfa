"""Signs that learning is going wrong, from the medians of a curve's first and last steps."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from megarl.monitor.alarm import GapAlarm
from megarl.report.run import Column, Run

FEWEST_STEPS, WINDOW = 10, 50  # for a trend; the most steps in a median
SOLVED = 0.9  # of the reward's range
CUT, CLIPPED = "response_length/clip_ratio", "actor/pg_clipfrac"
ENTROPY, GAP = "actor/entropy", "training/rollout_logprob_gap"
EQUAL, KLS = "training/equal_reward_ratio", ("actor/kl_per_token", "actor/reward_kl_penalty")
STALE_GAP = "staleness/logprob_gap"
HELD_OUT = "val/loss"
OVERFITTED = 1.05  # times the lowest held-out loss
# What dynamic sampling saw, before its filter.
ALL_CUT, ALL_SCORE = "train/unfiltered_clip_ratio", "train/unfiltered_score"
KEPT = "train/informative_ratio"
SIGNS = {
    "clipping": (CUT, CLIPPED),
    "entropy": (ENTROPY,),
    "KL": KLS,
    "the log-prob gap": (GAP, STALE_GAP),
    "equal rewards": (EQUAL,),
}


@dataclass(frozen=True)
class Flag:
    name: str
    tag: str
    text: str


def flags(run: Run) -> list[Flag]:
    if run.config.algorithm.supervised:  # whose entropy and KL move as they should
        return list(_overfitting(run))
    return [*_clipping(run), *_entropy(run), *_kl(run), *_gap(run), *_equal(run)]


def judged(run: Run) -> list[str]:
    """The signs that have enough steps for a trend."""
    if run.config.algorithm.supervised:
        return ["the held-out loss"] if len(_curve(run, HELD_OUT)) > 1 else []
    return [name for name, tags in SIGNS.items() if any(_trend(run, tag) for tag in tags)]


def _curve(run: Run, tag: str, wanted: Column | None = None) -> Column:
    """A distance that was not finite counts as very large, and anything else as unknown."""
    steps, values = run.tags.get(tag, (np.empty(0), np.empty(0)))
    values = values if wanted is None else values[np.isin(steps, wanted)]
    known = ~np.isnan(values)
    return np.where(known, values, np.inf) if tag in (*KLS, GAP, STALE_GAP) else values[known]


def _usual(run: Run, tag: str, since: float = 0) -> Column:
    """With staleness, the first steps take short responses, and the last are left the long ones."""
    usual = np.all(run.under_way(), axis=0) | (not run.config.rollout.max_staleness)
    return _curve(run, tag, run.steps[usual & (run.steps >= since)])


def _trend(run: Run, tag: str, since: float = 0) -> list[float]:
    return _medians(_usual(run, tag, since))


def _stage_start(run: Run) -> float:
    limit = run.column("response_length/limit")
    return float(run.steps[limit == limit[-1]][0])


def _medians(values: Column) -> list[float]:
    """Of windows that end with the last step. Too short a curve has none."""
    if len(values) < FEWEST_STEPS:
        return []
    size = min(max(len(values) // 5, 3), WINDOW)
    return np.median(values[len(values) % size :].reshape(-1, size), axis=1).tolist()


def _progress(run: Run) -> list[float]:
    """The reward's medians, from 0 at the lowest reward of the run to 1 at the highest."""
    low, high = _curve(run, "critic/score/min"), _curve(run, "critic/score/max")
    if not (len(low) and len(high) and (span := float(high.max() - low.min())) > 0):
        return [0, 0]
    means = _trend(run, ALL_SCORE if ALL_SCORE in run.tags else "critic/score/mean")
    return [(x - low.min()) / span for x in means] or [0, 0]


def _overfitting(run: Run) -> Iterator[Flag]:
    losses = _curve(run, HELD_OUT)
    if len(losses) and losses[-1] > OVERFITTED * losses.min():
        text = f"The held-out loss is {losses[-1]:.3g}, up from {losses.min():.3g}."
        advice = "Train for fewer steps, lower optimizer.lr, or use `megarl export --best`."
        yield Flag("rising held-out loss", HELD_OUT, f"{text} {advice}")


def _clipping(run: Run) -> Iterator[Flag]:
    limit, cut = run.column("response_length/limit")[-1], ALL_CUT if ALL_CUT in run.tags else CUT
    longer = f"Raise rollout.max_response_tokens from {limit:.0f}, unless they are loops."
    slower = "Lower optimizer.lr, or take fewer updates a step."
    for tag, rise, subject, advice in (
        (cut, 0.1, "responses are cut at the length limit", longer),
        (CLIPPED, 0.05, "tokens are clipped by the loss", slower),
    ):
        m = _medians(values := _usual(run, tag, _stage_start(run)))
        if m and m[-1] > min(m) + rise + np.median(abs(np.diff(values))):  # small steps are noisy
            text = f"{m[-1]:.0%} of {subject}, up from {min(m):.0%}. {advice}"
            yield Flag("rising clipped share", tag, text)


def _entropy(run: Run) -> Iterator[Flag]:
    """It also falls when all is well, as the reward climbs."""
    *_, before, now = _progress(run)
    stalled = now < min(SOLVED, before + 0.05)
    m = _trend(run, ENTROPY)
    # Most of a fall can lie within the first window.
    if m and stalled and m[-1] < (first := np.median(_curve(run, ENTROPY)[:3])) / 4:
        text = f"Entropy fell from {first:.3g} to {m[-1]:.3g}, and the reward has stalled."
        advice = "Raise algorithm.clip_high or algorithm.entropy_coef, or lower optimizer.lr."
        yield Flag("collapsing entropy", ENTROPY, f"{text} {advice}")


def _kl(run: Run) -> Iterator[Flag]:
    """KL grows from 0 in any run. Steady growth only doubles it in the second half."""
    resets = any(stage.reset_reference for stage in run.config.rollout.stages)
    since = max(_stage_start(run) * resets, run.config.critic.warmup_steps + 1)
    for tag in KLS:
        m = _trend(run, tag, since)
        if m and m[-1] > min(max(3 * (half := m[(len(m) - 1) // 2]), 0.1), 10):
            text = f"KL to the reference is {m[-1]:.3g} a token, and was {half:.3g} halfway."
            yield Flag("runaway KL", tag, f"{text} Raise algorithm.kl.coef, or lower optimizer.lr.")
            return


def _gap(run: Run) -> Iterator[Flag]:
    gaps, alarm = _curve(run, GAP), GapAlarm(run.config.rollout.truncated)
    if len(gaps) and not run.config.rollout.replay:  # whose log-probs are another run's
        alarm.healthy = gaps[:3].tolist() if len(gaps) > 3 else []
        if text := alarm.check((_medians(gaps) or gaps.tolist())[-1]):
            yield Flag("growing log-prob gap", GAP, text[0].upper() + text[1:])
    # Where every token is stale, a wrong sync shows only here, on top of the policy's drift.
    if (m := _trend(run, STALE_GAP)) and m[-1] > max(2 * m[0], 0.1):
        text = f"The log-prob gap of stale tokens is {m[-1]:.3g}, up from {m[0]:.3g}."
        advice = "Lower rollout.max_staleness or optimizer.lr. `megarl verify` checks the sync."
        yield Flag("growing log-prob gap", STALE_GAP, f"{text} {advice}")


def _equal(run: Run) -> Iterator[Flag]:
    tag, algorithm = KEPT if KEPT in run.tags else EQUAL, run.config.algorithm
    ungrouped = algorithm.advantage_name in ("reinforce_pp", "batch_norm", "reward")
    if not (m := _trend(run, tag)) or ungrouped or algorithm.has_critic:
        return
    if (share := m[-1] if tag == EQUAL else 1 - m[-1]) > 2 / 3:
        advice = (
            "Check the reward and the prompts' difficulty, or raise rollout.samples_per_prompt."
        )
        if _progress(run)[-1] >= SOLVED:
            advice = "The model has learned these prompts: stop, or bring harder ones."
        text = f"{share:.0%} of groups have equal rewards, and teach nothing. {advice}"
        yield Flag("equal rewards", tag, text)
