"""The one table of names and splits between Hugging Face's tensors and Megatron's parameters.

Loading reads it one way, and resharding the other.
"""

from dataclasses import dataclass
from typing import NamedTuple

from megarl.models.spec import ModelSpec

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
Run = tuple[str, int, int]  # a Hugging Face name, and a start and a length along the split


class Piece(NamedTuple):
    """`length` slices of the tensor `name` from `start`, found in a shard at `offset`."""

    name: str
    start: int
    length: int
    offset: int


@dataclass(frozen=True)
class Entry:
    """One Megatron parameter: `runs` laid end to end along `dim`, then cut among TP ranks."""

    parameter: str
    shapes: dict[str, tuple[int, ...]]  # of the Hugging Face tensors in it
    runs: list[Run]
    dim: int
    shard_length: int | None  # None: every TP rank holds it whole

    def pieces(self, tp_rank: int) -> list[Piece]:
        """What a rank holds. The rest of its shard, if any, is vocabulary padding."""
        size = self.shard_length or sum(length for *_, length in self.runs)
        at = -tp_rank * size if self.shard_length else 0
        pieces = []
        for name, start, length in self.runs:
            first, last = max(at, 0), min(at + length, size)
            if first < last:
                pieces.append(Piece(name, start + first - at, last - first, first))
            at += length
        return pieces


def vocab_shard_rows(vocab: int, tp: int) -> int:
    return -(-vocab // tp)


def weight_table(spec: ModelSpec, tp: int) -> list[Entry]:
    """Parameters have the names of Megatron's torch layers, numbered over the whole model.

    A tied model has no entry for its output layer.
    """
    rows = vocab_shard_rows(spec.vocab, tp)
    table = [
        _single("embedding.word_embeddings.weight", EMBEDDING, (spec.vocab, spec.hidden), rows)
    ]
    for i in range(spec.layers):
        table += _layer(spec, tp, f"decoder.layers.{i}.", f"model.layers.{i}.")
    table.append(_single("decoder.final_layernorm.weight", "model.norm.weight", (spec.hidden,)))
    if spec.values:
        table.append(_single("output_layer.weight", "score.weight", (1, spec.hidden)))
        table.append(_single("output_layer.bias", "score.bias", (1,)))
    elif not spec.tied:
        table.append(_single("output_layer.weight", HEAD, (spec.vocab, spec.hidden), rows))
    return table


def tensor_shapes(spec: ModelSpec) -> dict[str, tuple[int, ...]]:
    return {name: shape for entry in weight_table(spec, 1) for name, shape in entry.shapes.items()}


def _single(
    parameter: str, name: str, shape: tuple[int, ...], shard: int | None = None, dim: int = 0
) -> Entry:
    return Entry(parameter, {name: shape}, [(name, 0, shape[dim])], dim, shard)


def _interleaved(
    parameter: str, rows: dict[str, int], rest: tuple[int, ...], parts: int, tp: int
) -> Entry:
    """The first of `parts` parts of each tensor, then the second of each, and so on."""
    runs = [(name, i * n // parts, n // parts) for i in range(parts) for name, n in rows.items()]
    shapes = {name: (n, *rest) for name, n in rows.items()}
    return Entry(parameter, shapes, runs, 0, sum(rows.values()) // tp)


def _layer(spec: ModelSpec, tp: int, ours: str, theirs: str) -> list[Entry]:
    hidden, q, kv = spec.hidden, spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim

    def single(
        parameter: str, name: str, shape: tuple[int, ...], split_columns: bool = False
    ) -> Entry:
        shard = shape[1] // tp if split_columns else None
        return _single(ours + parameter, theirs + name, shape, shard, int(split_columns))

    def qkv(kind: str, rest: tuple[int, ...]) -> Entry:
        sizes = {"q": q, "k": kv, "v": kv}
        rows = {f"{theirs}self_attn.{x}_proj.{kind}": n for x, n in sizes.items()}
        return _interleaved(
            f"{ours}self_attention.linear_qkv.{kind}", rows, rest, spec.kv_heads, tp
        )

    gate_up = {f"{theirs}mlp.{x}_proj.weight": spec.ffn for x in ("gate", "up")}
    entries = [
        single("input_layernorm.weight", "input_layernorm.weight", (hidden,)),
        qkv("weight", (hidden,)),
        single("self_attention.linear_proj.weight", "self_attn.o_proj.weight", (hidden, q), True),
        single("pre_mlp_layernorm.weight", "post_attention_layernorm.weight", (hidden,)),
        _interleaved(f"{ours}mlp.linear_fc1.weight", gate_up, (hidden,), tp, tp),
        single("mlp.linear_fc2.weight", "mlp.down_proj.weight", (hidden, spec.ffn), True),
    ]
    if spec.qkv_bias:
        entries.append(qkv("bias", ()))
    if spec.output_bias:
        entries.append(
            single("self_attention.linear_proj.bias", "self_attn.o_proj.bias", (hidden,))
        )
    for x in "qk" if spec.qk_norm else "":
        name = f"self_attn.{x}_norm.weight"
        entries.append(single(f"self_attention.{x}_layernorm.weight", name, (spec.head_dim,)))
    return entries
