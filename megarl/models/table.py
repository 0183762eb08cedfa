"""The one table of names and splits between Hugging Face's tensors and Megatron's parameters.

Loading reads it one way, and resharding the other.
"""

from dataclasses import replace

from megarl.cluster.layout import Layout
from megarl.models.entry import Entry, Shape, replicated, split
from megarl.models.spec import ModelSpec

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


def weight_table(spec: ModelSpec, layout: Layout) -> list[Entry]:
    """Parameters have the names of Megatron's torch layers, numbered over the whole model.

    A tied model has no entry for its output layer.
    """
    tp = layout.tp
    vocab_shape = (spec.vocab, spec.hidden)
    embedding = split("embedding.word_embeddings.weight", EMBEDDING, vocab_shape, 0, tp)
    table = [replace(embedding, tied=spec.tied)]
    for index, layer in enumerate(spec.layer_blocks):
        for block in layer:
            for entry in block.entries(layout):
                table.append(entry.prefixed(f"decoder.layers.{index}.", f"model.layers.{index}."))
    table.append(replicated("decoder.final_layernorm.weight", "model.norm.weight", (spec.hidden,)))
    if spec.values:
        table.append(replicated("output_layer.weight", "score.weight", (1, spec.hidden)))
        table.append(replicated("output_layer.bias", "score.bias", (1,)))
    elif not spec.tied:
        table.append(split("output_layer.weight", HEAD, vocab_shape, 0, tp))
    if spec.tower:
        table += spec.tower.entries()
    return table


def tensor_shapes(spec: ModelSpec) -> dict[str, Shape]:
    return shapes_in(weight_table(spec, Layout()))


def shapes_in(table: list[Entry]) -> dict[str, Shape]:
    return {name: shape for entry in table for name, shape in entry.shapes.items()}


def buffer_names(spec: ModelSpec) -> set[str]:
    """The tensors that never change, and that are float32 whatever the model's precision."""
    return {name for entry in weight_table(spec, Layout()) if entry.buffer for name in entry.shapes}


def float32_names(spec: ModelSpec) -> set[str]:
    """The tensors that an export holds in float32, whatever its precision."""
    table = weight_table(spec, Layout())
    return set(shapes_in([entry for entry in table if entry.buffer or entry.stored_in_float32]))
