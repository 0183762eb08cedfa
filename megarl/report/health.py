"""Signs that learning is going wrong, judged by the medians of windows of steps."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from megarl.monitor.alarm import GapAlarm
from megarl.report.experts import IMBALANCE
from megarl.report.run import EMPTY_CURVE, Column, Run

FEWEST_STEPS = 10  # for a trend
WINDOW = 50  # the most steps in a median
SOLVED = 0.9  # of the reward's range
STALLED = 0.05  # of the reward's range, gained from one window to the next
UNBALANCED = 1.5  # times the load imbalance of the first window
OVERFITTED = 1.05  # times the lowest held-out loss

CUT = "response_length/clip_ratio"
CLIPPED = "actor/pg_clipfrac"
ENTROPY = "actor/entropy"
KLS = ("actor/kl_per_token", "actor/reward_kl_penalty")
GAP = "training/rollout_logprob_gap"
STALE_GAP = "staleness/logprob_gap"
SKIPPED = "perf/skipped_token_ratio"
EQUAL = "training/equal_reward_ratio"
HELD_OUT = "val/loss"
TEACHER_KL = "teacher/kl_per_token"
HELD_OUT_KL = "val/teacher_kl"
# What dynamic sampling saw, before its filter.
UNFILTERED_CUT = "train/unfiltered_clip_ratio"
UNFILTERED_SCORE = "train/unfiltered_score"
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
    """A warning about one curve, with what to do."""

    name: str
    tag: str
    text: str


def flags(run: Run) -> list[Flag]:
    if run.config.algorithm.supervised:  # whose entropy and KL move as they should
        return list(_overfitting(run))
    checks = (
        _rising_clipping,
        _collapsing_entropy,
        _runaway_kl,
        _leaving_the_teacher,
        _growing_gap,
        _equal_rewards,
        _growing_imbalance,
    )
    return [flag for check in checks for flag in check(run)]


def judged(run: Run) -> list[str]:
    """The signs that have enough steps for a trend."""
    if run.config.algorithm.supervised:
        return ["the held-out loss"] if len(_values(run, HELD_OUT)) > 1 else []
    return [name for name, tags in SIGNS.items() if any(_trend(run, tag) for tag in tags)]


def _overfitting(run: Run) -> Iterator[Flag]:
    losses = _values(run, HELD_OUT)
    if len(losses) and losses[-1] > OVERFITTED * losses.min():
        text = f"The held-out loss is {losses[-1]:.3g}, up from {losses.min():.3g}."
        advice = "Train for fewer steps, lower optimizer.lr, or use `megarl export --best`."
        yield Flag("rising held-out loss", HELD_OUT, f"{text} {advice}")


def _rising_clipping(run: Run) -> Iterator[Flag]:
    limit = run.column("response_length/limit")[-1]
    yield from _rising_share(
        run,
        tag=UNFILTERED_CUT if UNFILTERED_CUT in run.curves else CUT,
        allowed_rise=0.1,
        subject="responses are cut at the length limit",
        advice=f"Raise rollout.max_response_tokens from {limit:.0f}, unless they are loops.",
    )
    yield from _rising_share(
        run,
        tag=CLIPPED,
        allowed_rise=0.05,
        subject="tokens are clipped by the loss",
        advice="Lower optimizer.lr, or take fewer updates a step.",
    )


def _rising_share(
    run: Run, tag: str, allowed_rise: float, subject: str, advice: str
) -> Iterator[Flag]:
    """Flags a share that has risen from its lowest under the current length limit."""
    values = _typical_values(run, tag, since=_stage_start(run))
    trend = _window_medians(values)
    if not trend:
        return
    noise = np.median(abs(np.diff(values)))
    if trend[-1] > min(trend) + allowed_rise + noise:
        text = f"{trend[-1]:.0%} of {subject}, up from {min(trend):.0%}. {advice}"
        yield Flag("rising clipped share", tag, text)


def _collapsing_entropy(run: Run) -> Iterator[Flag]:
    """Flags a fall to a quarter, if the reward has stalled. Entropy also falls when all is well."""
    progress = _reward_progress(run)
    stalled = progress[-1] < min(SOLVED, progress[-2] + STALLED)
    trend = _trend(run, ENTROPY)
    if not trend or not stalled or run.config.algorithm.distills:  # whose teacher sets it
        return
    initial = np.median(_values(run, ENTROPY)[:3])  # most of a fall can lie in the first window
    if trend[-1] < initial / 4:
        text = f"Entropy fell from {initial:.3g} to {trend[-1]:.3g}, and the reward has stalled."
        advice = "Raise algorithm.clip_high or algorithm.entropy_coef, or lower optimizer.lr."
        yield Flag("collapsing entropy", ENTROPY, f"{text} {advice}")


def _runaway_kl(run: Run) -> Iterator[Flag]:
    """Flags a KL that tripled in the second half. Steady growth from 0 would only double it."""
    since: float = run.config.critic.warmup_steps + 1
    if any(stage.reset_reference for stage in run.config.rollout.stages):
        since = max(_stage_start(run), since)
    for tag in KLS:
        trend = _trend(run, tag, since)
        if not trend:
            continue
        halfway = trend[(len(trend) - 1) // 2]
        if trend[-1] > np.clip(3 * halfway, 0.1, 10):
            text = f"KL to the reference is {trend[-1]:.3g} a token, and was {halfway:.3g} halfway."
            yield Flag("runaway KL", tag, f"{text} Raise algorithm.kl.coef, or lower optimizer.lr.")
            return


def _leaving_the_teacher(run: Run) -> Iterator[Flag]:
    """Flags a KL above its first value, where nothing but the teacher should move it."""
    trend = _trend(run, TEACHER_KL)
    if run.config.algorithm.distills and trend and trend[-1] > max(1.5 * trend[0], 0.01):
        text = f"KL to the teacher is {trend[-1]:.3g} a token, up from {trend[0]:.3g}."
        yield Flag("rising KL to the teacher", TEACHER_KL, f"{text} Lower optimizer.lr.")


def _growing_gap(run: Run) -> Iterator[Flag]:
    if not run.config.rollout.replay:  # whose log-probs are another run's
        text = _gap_warning(run)
        if text:
            yield Flag("growing log-prob gap", GAP, text[0].upper() + text[1:])
    # Where every token is stale, a wrong sync shows only here, on top of the policy's drift.
    trend = _trend(run, STALE_GAP)
    if trend and trend[-1] > max(2 * trend[0], 0.1):
        text = f"The log-prob gap of stale tokens is {trend[-1]:.3g}, up from {trend[0]:.3g}."
        advice = "Lower rollout.max_staleness or optimizer.lr. `megarl verify` checks the sync."
        yield Flag("growing log-prob gap", STALE_GAP, f"{text} {advice}")


def _gap_warning(run: Run) -> str | None:
    """What the run's alarm says of the last window's median."""
    measured = np.isin(run.steps, run.curves.get(GAP, EMPTY_CURVE)[0])
    if not measured.any():
        return None
    gaps = _values(run, GAP, run.steps)
    skipped = run.column(SKIPPED)[measured]
    alarm = GapAlarm(run.config.rollout.truncated, run.config.has_fp8)
    for gap, share in zip(gaps[:-1], skipped[:-1], strict=True):
        alarm.check(gap, share)  # from which it takes its baseline
    return alarm.check(_latest(gaps), _latest(skipped))


def _equal_rewards(run: Run) -> Iterator[Flag]:
    algorithm = run.config.algorithm
    learns_anyway = ("reinforce_pp", "batch_norm", "reward", "remax", "gdpo")
    if (
        algorithm.has_critic
        or run.config.teacher.paths
        or algorithm.advantage_name in learns_anyway
    ):
        return  # these learn from such groups too
    tag = KEPT if KEPT in run.curves else EQUAL
    trend = _trend(run, tag)
    if not trend:
        return
    share = trend[-1] if tag == EQUAL else 1 - trend[-1]
    if share <= 2 / 3:
        return
    advice = "Check the reward and the prompts' difficulty, or raise rollout.samples_per_prompt."
    if _reward_progress(run)[-1] >= SOLVED:
        advice = "The model has learned these prompts: stop, or bring harder ones."
    text = f"{share:.0%} of groups have equal rewards, and teach nothing. {advice}"
    yield Flag("equal rewards", tag, text)


def _growing_imbalance(run: Run) -> Iterator[Flag]:
    """Flags only growth: on one task, a trained router's load is uneven from the start."""
    trend = _trend(run, IMBALANCE)
    if trend and trend[-1] > UNBALANCED * trend[0]:
        text = f"The busiest expert has {trend[-1]:.2f}× the mean load, up from {trend[0]:.2f}×."
        advice = "Raise algorithm.balance_coef, or lower optimizer.lr."
        yield Flag("growing load imbalance", IMBALANCE, f"{text} {advice}")


def _reward_progress(run: Run) -> list[float]:
    """The reward's trend, from 0 at the run's lowest reward to 1 at its highest. 0 if unknown."""
    minima = _values(run, "critic/score/min")
    maxima = _values(run, "critic/score/max")
    trend = _trend(run, UNFILTERED_SCORE if UNFILTERED_SCORE in run.curves else "critic/score/mean")
    if not (len(minima) and len(maxima) and trend) or maxima.max() <= minima.min():
        return [0, 0]
    lowest = minima.min()
    return [(reward - lowest) / (maxima.max() - lowest) for reward in trend]


def _stage_start(run: Run) -> float:
    """The first step with the current length limit."""
    limit = run.column("response_length/limit")
    return float(run.steps[limit == limit[-1]][0])


def _trend(run: Run, tag: str, since: float = 0) -> list[float]:
    return _window_medians(_typical_values(run, tag, since))


def _latest(values: Column) -> float:
    """The last window's median, or the last value of too short a curve."""
    return (_window_medians(values) or values.tolist())[-1]


def _window_medians(values: Column) -> list[float]:
    """The medians of equal windows that end with the last value. Too short a curve has none."""
    if len(values) < FEWEST_STEPS:
        return []
    size = min(max(len(values) // 5, 3), WINDOW)
    windows = values[len(values) % size :].reshape(-1, size)
    return np.median(windows, axis=1).tolist()


def _typical_values(run: Run, tag: str, since: float = 0) -> Column:
    """A tag's values from step `since`, without the steps that fill or drain the pipeline.

    With staleness, the first steps take short responses, and the last are left the long ones.
    """
    chosen = run.steps >= since
    if run.config.rollout.max_staleness:
        chosen &= run.warmed_up() & run.before_draining()
    return _values(run, tag, run.steps[chosen])


def _values(run: Run, tag: str, at_steps: Column | None = None) -> Column:
    """A tag's values. A KL or gap that was not finite is infinite, and other such are left out."""
    steps, values = run.curves.get(tag, EMPTY_CURVE)
    if at_steps is not None:
        values = values[np.isin(steps, at_steps)]
    if tag in (*KLS, GAP, STALE_GAP):
        return np.where(np.isnan(values), np.inf, values)
    return values[~np.isnan(values)]
