"""A step's token sequences. Packs are made of these, and most samples are just one."""

from functools import cache

import numpy as np

from megarl.data.summaries import Indices, Summaries


class Lines:
    """The lines of all a step's samples, numbered in the order of the samples."""

    def __init__(self, samples: Summaries) -> None:
        self.summary = cache(samples.line)
        self.lengths = samples.line_column("response_tokens").astype(np.intp)
        self.counts = samples.column("lines").astype(np.intp)
        self.firsts = self.counts.cumsum() - self.counts  # of each sample
        self.sample_of = np.arange(len(samples)).repeat(self.counts)

    def of(self, samples: Indices) -> Indices:
        """The lines of these samples, in order."""
        counts = self.counts[samples]
        before = counts.cumsum() - counts
        return np.arange(counts.sum()) + (self.firsts[samples] - before).repeat(counts)
