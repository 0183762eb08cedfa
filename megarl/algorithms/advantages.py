"""Rewards to advantages."""

import numpy as np
from numpy.typing import ArrayLike, NDArray


def grpo(rewards: ArrayLike, groups: ArrayLike) -> NDArray[np.float64]:
    """(reward - group mean) / (group sample deviation + 1e-6). A group of one keeps its reward."""
    scores = np.asarray(rewards, np.float64)
    _, first, group, size = np.unique(
        np.asarray(groups), return_index=True, return_inverse=True, return_counts=True
    )
    # Measured from a member, equal rewards are exactly 0: no rounding residue gets amplified.
    shifted = scores - scores[first][group]
    centred = shifted - (np.bincount(group, shifted) / size)[group]
    deviation = np.sqrt(np.bincount(group, centred**2) / np.maximum(size - 1, 1))
    return np.where(size[group] > 1, centred / (deviation[group] + 1e-6), scores / (1 + 1e-6))
