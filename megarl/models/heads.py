"""Which attention heads each tensor-parallel and context-parallel rank takes."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Share:
    """The query heads that one rank attends for, and the KV head of each."""

    queries: range
    kv_of_query: list[int]

    @property
    def kv(self) -> range:
        return range(self.kv_of_query[0], self.kv_of_query[-1] + 1)

    @property
    def is_grouped(self) -> bool:
        """Whether every KV head serves as many queries, as GQA kernels require."""
        return len({self.kv_of_query.count(head) for head in self.kv}) == 1

    @property
    def kernel_kv_heads(self) -> int:
        """The KV heads that the kernel gets. If they aren't grouped, each query gets a copy."""
        return len(self.kv) if self.is_grouped else len(self.queries)


def local_heads(heads: int, kv_heads: int, tp: int) -> tuple[int, int]:
    """The query heads and KV heads of one TP rank. KV heads are copied where there are too few."""
    return heads // tp, max(kv_heads // tp, 1)


def head_shares(heads: int, kv_heads: int, ranks: int) -> list[Share]:
    """Each rank's share. They differ by at most one query head, and may overlap in a KV head."""
    spans = [range(r * heads // ranks, (r + 1) * heads // ranks) for r in range(ranks)]
    return [Share(span, [head * kv_heads // heads for head in span]) for span in spans]
