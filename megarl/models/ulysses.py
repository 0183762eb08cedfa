"""Ulysses context parallelism: around attention, ranks trade their tokens for a share of heads.

Rank r holds tokens r, r + cp, r + 2 cp, ... of a pack (see data.packing).
"""

import torch
from megatron.core.tensor_parallel import all_to_all
from torch import Tensor
from torch.distributed import ProcessGroup

from megarl.models.heads import head_shares


class Ulysses:
    def __init__(self, heads: int, kv_heads: int, group: ProcessGroup) -> None:
        self._group, self._shares = group, head_shares(heads, kv_heads, group.size())
        self._mine = mine = self._shares[group.rank()]
        self.heads = len(mine.queries)
        self.kv_heads = mine.kernel_kv_heads

    def to_heads(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """[this rank's tokens, all heads, size] to [all tokens, this rank's heads, size]."""
        ranks, mine = len(self._shares), self._mine
        if ranks == 1:
            return q, k, v
        outgoing = torch.cat(
            [
                x[:, span.start : span.stop].transpose(0, 1)
                for share in self._shares
                for x, span in ((q, share.queries), (k, share.kv), (v, share.kv))
            ]
        )
        sizes = [len(share.queries) + 2 * len(share.kv) for share in self._shares]
        incoming = all_to_all(self._group, outgoing, [sizes[self._group.rank()]] * ranks, sizes)
        by_token = incoming.unflatten(0, (ranks, -1)).permute(2, 0, 1, 3)
        parts = by_token.split([self.heads, len(mine.kv), len(mine.kv)], 2)
        q, k, v = (part.contiguous().flatten(0, 1) for part in parts)
        if not mine.is_grouped:
            k, v = (
                torch.stack([x[:, head - mine.kv.start] for head in mine.kv_of_query], 1)
                for x in (k, v)
            )
        return q, k, v

    def to_tokens(self, out: Tensor) -> Tensor:
        """The way back, for attention's output."""
        ranks = len(self._shares)
        if ranks == 1:
            return out
        outgoing = out.unflatten(0, (-1, ranks)).permute(1, 2, 0, 3).flatten(0, 1)
        sizes = [len(share.queries) for share in self._shares]
        return all_to_all(self._group, outgoing, sizes, [self.heads] * ranks).transpose(0, 1)
