"""Divides an update's samples among the data-parallel ranks, by array operations alone."""

import numpy as np
from numpy.typing import NDArray

from megarl.data.planning import added_length, deal
from megarl.data.summaries import Indices, Mask, Summaries
from megarl.models.spec import ModelSpec
from megarl.training.lines import Lines

_KNOTS = 40  # lengths whose cost is exact. Between them it is interpolated


class Balance:
    """The estimated costs of a step's samples. Every rank works out the same."""

    def __init__(self, spec: ModelSpec, summaries: Summaries, lines: Lines) -> None:
        self._summaries = summaries
        self._is_single = lines.counts == 1
        read = summaries.line_column("prompt_tokens") + summaries.line_column("inserted_tokens")
        inputs = read + lines.lengths - 1
        self._flops = _flops_by_length(spec, int(inputs.max(initial=1)))
        head = spec.flops(1, 1) - spec.flops(1, 0)
        costs = self._flops[inputs] + head * lines.lengths
        self._costs = np.bincount(lines.sample_of, costs, len(summaries))

    def owners(self, samples: Indices, ranks: int, limit: int) -> Indices:
        """The rank of each of these samples. Those with one prompt stay together, up to `limit`."""
        prompts = self._summaries.column("prompt")[samples]
        prompt_tokens = self._summaries.column("prompt_tokens")[samples]
        is_single = self._is_single[samples]
        shares = np.zeros(len(samples), bool)  # with the sample before
        shares[1:] = (prompts[1:] == prompts[:-1]) & is_single[1:] & is_single[:-1]
        tokens = self._summaries.tokens[samples]
        shares[_cuts(shares, tokens - 1, added_length(tokens, prompt_tokens), limit)] = False

        costs = self._costs[samples] - shares * self._flops[prompt_tokens - 1]
        bundle_of = np.cumsum(~shares) - 1
        return deal(np.bincount(bundle_of, costs).astype(float), ranks)[bundle_of]


def _flops_by_length(spec: ModelSpec, longest: int) -> NDArray[np.float64]:
    """Of a pass without the head, over 0 to `longest` tokens."""
    knots = sorted({0, *np.geomspace(1, longest, _KNOTS).round().astype(int).tolist()})
    exact = [spec.flops(tokens, 0) for tokens in knots]
    return np.interp(np.arange(longest + 1), knots, exact).round()


def _cuts(shares: Mask, alone: Indices, added: Indices, limit: int) -> Indices:
    """The samples that begin a bundle. Each pass cuts one off every run of a shared prompt."""
    starts = np.flatnonzero(~shares)
    ends = np.append(starts[1:], len(shares))[: len(starts)]
    totals = added.cumsum()
    cuts = [starts]
    while len(starts):
        room = np.maximum(limit - alone[starts], 0)
        starts = totals.searchsorted(totals[starts] + room, "right")
        continues = starts < ends
        starts, ends = starts[continues], ends[continues]
        cuts.append(starts)
    return np.concatenate(cuts)
