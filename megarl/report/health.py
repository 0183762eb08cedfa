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


@dataclass(frozen=True)
class Flag:
    name: str
    tag: str
    text: str


def flags(run: Run) -> list[Flag]:
    return [*_clipping(run), *_entropy(run), *_kl(run), *_gap(run), *_equal(run)]


def _curve(run: Run, tag: str, since: float = 0) -> Column:
    """What was not finite counts as very large."""
    steps, values = run.tags.get(tag, (np.empty(0), np.empty(0)))
    return np.nan_to_num(values[steps >= since], nan=np.inf, posinf=np.inf)


def _medians(values: Column) -> list[float]:
    """Of windows that end with the last step. Too short a curve has none."""
    if len(values) < FEWEST_STEPS:
        return []
    size = min(max(len(values) // 5, 3), WINDOW)
    return np.median(values[len(values) % size :].reshape(-1, size), axis=1).tolist()


def _progress(run: Run) -> list[float]:
    """The reward's medians, from 0 at the lowest reward of the run to 1 at the highest."""
    low, high = _curve(run, "critic/score/min"), _curve(run, "critic/score/max")
    if not (len(low) and len(high) and 0 < (span := float(high.max() - low.min())) < np.inf):
        return [0, 0]
    return [(x - low.min()) / span for x in _medians(_curve(run, "critic/score/mean"))] or [0, 0]


def _clipping(run: Run) -> Iterator[Flag]:
    limit = run.column("response_length/limit")
    since = run.steps[limit == limit[-1]][0]
    cut = "train/unfiltered_clip_ratio" if "train/unfiltered_clip_ratio" in run.tags else CUT
    longer = f"Raise rollout.max_response_tokens from {limit[-1]:.0f}, unless they are loops."
    slower = "Lower optimizer.lr, or take fewer updates a step."
    for tag, rise, subject, advice in (
        (cut, 0.1, "responses are cut at the length limit", longer),
        (CLIPPED, 0.05, "tokens are clipped by the loss", slower),
    ):
        if (m := _medians(_curve(run, tag, since))) and m[-1] > min(m) + rise:
            text = f"{m[-1]:.0%} of {subject}, up from {min(m):.0%}. {advice}"
            yield Flag("rising clipped share", tag, text)


def _entropy(run: Run) -> Iterator[Flag]:
    """It also falls when all is well, as the reward climbs."""
    *_, before, now = _progress(run)
    stalled = now < min(SOLVED, before + 0.05)
    if (m := _medians(_curve(run, ENTROPY))) and m[-1] < m[0] / 4 and stalled:
        text = f"Entropy fell from {m[0]:.3g} to {m[-1]:.3g}, and the reward has stalled."
        advice = "Raise algorithm.clip_high or algorithm.entropy_coef, or lower optimizer.lr."
        yield Flag("collapsing entropy", ENTROPY, f"{text} {advice}")


def _kl(run: Run) -> Iterator[Flag]:
    """KL grows from 0 in any run. Steady growth only doubles it in the second half."""
    for tag in KLS:
        m = _medians(_curve(run, tag))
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


def _equal(run: Run) -> Iterator[Flag]:
    tag = "train/informative_ratio" if "train/informative_ratio" in run.tags else EQUAL
    if not (m := _medians(_curve(run, tag))) or run.config.algorithm.has_critic:
        return
    if (share := m[-1] if tag == EQUAL else 1 - m[-1]) > 2 / 3:
        advice = (
            "Check the reward and the prompts' difficulty, or raise rollout.samples_per_prompt."
        )
        if _progress(run)[-1] >= SOLVED:
            advice = "The model has learned these prompts: stop, or bring harder ones."
        text = f"{share:.0%} of groups have equal rewards, and teach nothing. {advice}"
        yield Flag("equal rewards", tag, text)
