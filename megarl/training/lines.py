"""A step's token sequences. Packs are made of these, and most samples are just one."""

from collections.abc import Sequence

import numpy as np

from megarl.data.sample import Summary
from megarl.training.batch import Indices

EPISODE = "episode"  # the column that tells which of a pack's rows form one response


class Lines:
    """The lines of all a step's samples, numbered in the order of the samples."""

    def __init__(self, samples: Sequence[Summary]) -> None:
        self.summaries = [line for sample in samples for line in sample.lines or (sample,)]
        self.lengths = np.array([line.response_tokens for line in self.summaries], np.intp)
        self.counts = np.array([len(sample.lines) or 1 for sample in samples], np.intp)
        self.firsts = self.counts.cumsum() - self.counts  # of each sample
        self.sample_of = np.arange(len(samples)).repeat(self.counts)

    def of(self, samples: Indices) -> Indices:
        """The lines of these samples, in order."""
        return np.flatnonzero(np.isin(self.sample_of, samples))
