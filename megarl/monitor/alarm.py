"""The alarm for a wrong weight sync: the engine's log-probs part from the trainer's."""

import statistics
from typing import Any

# bf16 rounding alone leaves a gap of 0.01 to 0.04.
_MAX_ROUNDING_GAP = 0.1
_MAX_FP8_GAP = 0.3
# A gap has grown if it passes the median of the first steps by this factor, plus the margin.
_BASELINE_STEPS = 3
_FACTOR = 2.0
_MARGIN = 0.002
# Of a step that skips more of its tokens than this, too few are left to show a growth.
_MOST_SKIPPED = 0.8


class GapAlarm:
    """Watches the mean gap between the engine's and the trainer's log-probs, step by step."""

    def __init__(self, truncated: bool, fp8: bool = False) -> None:
        """Top-p and top-k, if `truncated`, add a gap of their own from the start."""
        self._truncated = truncated
        self._max_gap = _MAX_FP8_GAP if fp8 else _MAX_ROUNDING_GAP
        self.healthy: list[float] = []

    def state(self) -> dict[str, Any]:
        return {"healthy_gaps": list(self.healthy)}

    def restore(self, state: dict[str, Any]) -> None:
        self.healthy = state["healthy_gaps"]

    def check(self, gap: float, skipped: float = 0.0) -> str | None:
        """A warning, if the gap is large or has grown.

        It compares with the first steps, because an engine that misses its syncs drifts slowly.
        `skipped` is the share of the step's tokens that the trainer didn't compute.
        """
        advice = (
            "The engine may not have the trainer's weights: run `megarl verify` on this recipe."
        )
        subject = f"the log-prob gap between engine and trainer is {gap:.4f}"
        is_steady = skipped <= _MOST_SKIPPED
        if self.healthy and is_steady:
            usual = statistics.median(self.healthy)
            if gap > _FACTOR * usual + _MARGIN:
                return f"{subject}, up from {usual:.4f}. {advice}"
        if gap > self._max_gap and not self._truncated:
            return f"{subject}, more than rounding explains. {advice}"
        if is_steady and len(self.healthy) < _BASELINE_STEPS:
            self.healthy.append(gap)
        return None
