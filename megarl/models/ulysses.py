"""Ulysses context parallelism: around attention, ranks trade their tokens for a share of heads.

Rank r holds tokens r, r + cp, r + 2 cp, ... of a pack (see data.packing).
"""

import torch
from megatron.core.tensor_parallel import all_to_all
from torch import Tensor
from torch.distributed import ProcessGroup

from megarl.models.heads import head_shares


class Ulysses:
    """The two exchanges around attention, for one rank of a context-parallel group."""

    def __init__(self, heads: int, kv_heads: int, group: ProcessGroup) -> None:
        self._group = group
        self._shares = head_shares(heads, kv_heads, group.size())
        self._own = self._shares[group.rank()]
        self.own_heads = self._own.queries
        self.heads = len(self._own.queries)
        self.kv_heads = self._own.kernel_kv_heads

    def to_heads(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """[this rank's tokens, all heads, size] to [all tokens, this rank's heads, size]."""
        ranks = len(self._shares)
        if ranks == 1:
            return q, k, v
        own = self._own
        by_receiver = []
        for share in self._shares:
            for x, heads in ((q, share.queries), (k, share.kv), (v, share.kv)):
                by_receiver.append(x[:, heads.start : heads.stop].transpose(0, 1))
        outgoing = torch.cat(by_receiver)
        sent = [len(share.queries) + 2 * len(share.kv) for share in self._shares]
        received = [sent[self._group.rank()]] * ranks
        incoming = all_to_all(self._group, outgoing, received, sent)

        by_token = incoming.unflatten(0, (ranks, -1)).permute(2, 0, 1, 3)
        parts = by_token.split([self.heads, len(own.kv), len(own.kv)], 2)
        q, k, v = (part.contiguous().flatten(0, 1) for part in parts)
        if not own.is_grouped:
            k = self._copy_for_each_query(k)
            v = self._copy_for_each_query(v)
        return q, k, v

    def share_of_heads(self, x: Tensor) -> Tensor:
        """`to_heads` for one tensor, which has a row for each query head."""
        ranks = len(self._shares)
        if ranks == 1:
            return x
        sent = [len(share.queries) for share in self._shares]
        incoming = all_to_all(self._group, x.transpose(0, 1), [self.heads] * ranks, sent)
        return incoming.unflatten(0, (ranks, -1)).permute(2, 0, 1, 3).flatten(0, 1)

    def _copy_for_each_query(self, kv: Tensor) -> Tensor:
        first = self._own.kv.start
        return torch.stack([kv[:, head - first] for head in self._own.kv_of_query], 1)

    def to_tokens(self, out: Tensor) -> Tensor:
        """The way back, for attention's output."""
        ranks = len(self._shares)
        if ranks == 1:
            return out
        outgoing = out.unflatten(0, (-1, ranks)).permute(1, 2, 0, 3).flatten(0, 1)
        received = [len(share.queries) for share in self._shares]
        return all_to_all(self._group, outgoing, received, [self.heads] * ranks).transpose(0, 1)
