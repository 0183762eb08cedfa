"""Megatron's GPTModel for a Hugging Face model: this rank's chunks, filled from safetensors."""

import os
import re
from collections.abc import Sequence
from typing import Any

import torch
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.enums import AttnBackend
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from torch import Tensor

from megarl.cluster.groups import ProcessGroups
from megarl.cluster.layout import Layout
from megarl.models.backend import Backend
from megarl.models.blocks.gated_attention import GatedAttention
from megarl.models.blocks.norms import HeadNorms
from megarl.models.builders.delta_net import PackedDeltaNet
from megarl.models.builders.kit import make_kit
from megarl.models.builders.layer import layer_spec
from megarl.models.builders.tower import TowerModule, add_deep_outputs, embed_images
from megarl.models.entry import Entry, shard_length
from megarl.models.ownership import Place, held, in_shard, in_tensor
from megarl.models.spec import ModelSpec
from megarl.models.stored import StoredWeights
from megarl.models.table import weight_table

# Transformer Engine keeps a norm inside the linear layer that follows it.
_FUSED_NORMS = {
    "self_attention.linear_qkv.layer_norm_weight": "input_layernorm.weight",
    "mlp.linear_fc1.layer_norm_weight": "pre_mlp_layernorm.weight",
}
_FP8 = {
    "fp8": "hybrid",  # E4M3 forward, and E5M2 for gradients
    "fp8_recipe": "tensorwise",  # scales come from each tensor itself, so there is no state to save
    # With its cache of FP8 weights, each call's first pack would overwrite the gradients so far.
    "disable_parameter_transpose_cache": True,
}


class Trunk(GPTModel):
    """A GPTModel that stops at the hidden states. The fused head replaces its output layer."""

    tower: TowerModule  # in the first chunk of a model that sees images

    def _preprocess(self, *, packed_seq_params: Any, **kwargs: Any) -> tuple[Any, ...]:
        stream, *rest = super()._preprocess(packed_seq_params=packed_seq_params, **kwargs)
        if packed_seq_params.images is not None:
            stream = embed_images(self.tower, stream, packed_seq_params.images)
        return stream, *rest

    def _postprocess(self, hidden_states: Tensor, **_: Any) -> Tensor:
        return hidden_states

    def scale_embeddings(self, scale: float) -> None:
        """Scales the embedding's output, since a tied head shares its weight."""
        self.embedding.register_forward_hook(lambda _module, _inputs, output: output * scale)

    def set_recompute(self, mode: str) -> None:
        """Sets what the backward pass computes again. Megatron reads that in each forward pass."""
        config = self.config
        config.recompute_granularity = "full" if mode == "full" else None
        config.recompute_method = "uniform"
        config.recompute_num_layers = 1
        for layer in self.decoder.layers:
            layer.recompute_mlp = mode == "selective"
            if isinstance(layer.self_attention, PackedDeltaNet):
                layer.self_attention.recomputes = mode == "selective"

    @property
    def head_weight(self) -> Tensor:
        if self.share_embeddings_and_output_weights:
            return self.shared_embedding_or_output_weight()
        return self.output_layer.weight


def build_chunks(spec: ModelSpec, backend: Backend, groups: ProcessGroups) -> list[Trunk]:
    """One chunk for each virtual stage, with its weights not yet set."""
    layout = groups.layout
    ranges = layout.layer_ranges(spec.layers)
    config = _transformer_config(spec, backend, groups)
    for kernel in ("FLASH", "FUSED", "UNFUSED"):  # Megatron sets these, and stops at other values
        os.environ.pop(f"NVTE_{kernel}_ATTN", None)
    kit = make_kit(backend, config, groups)
    chunks = []
    for virtual in range(layout.vpp):
        index = virtual * layout.pp + groups.pp.rank()
        layers = [layer_spec(spec.layer_blocks[i], kit) for i in ranges[index]]
        chunk = Trunk(
            config,
            TransformerBlockSubmodules(layers, kit.norm),
            vocab_size=shard_length(spec.vocab, layout.tp) * layout.tp,
            max_sequence_length=spec.rope.max_positions,
            position_embedding_type="none",  # RoPE is in PackedAttention
            pre_process=index == 0,
            post_process=index == len(ranges) - 1,
            share_embeddings_and_output_weights=spec.tied,
            vp_stage=virtual if layout.vpp > 1 else None,
        )
        if spec.embedding_scale != 1 and chunk.pre_process:
            precision = backend.dtype if spec.rounds_embedding_scale else torch.float64
            chunk.scale_embeddings(torch.tensor(spec.embedding_scale, dtype=precision).item())
        if spec.tower and chunk.pre_process:
            chunk.tower = TowerModule(spec, backend.dtype, groups.world.device)
            chunk.tower.share_over_tp(layout.sequence_parallel)
            add_deep_outputs(chunk.decoder.layers, spec.tower.deep_layers)
        if spec.values and chunk.post_process:
            device = groups.world.device
            chunk.output_layer = torch.nn.Linear(spec.hidden, 1, device=device, dtype=backend.dtype)
        chunks.append(chunk)
    return chunks


def _transformer_config(
    spec: ModelSpec, backend: Backend, groups: ProcessGroups
) -> TransformerConfig:
    layout = groups.layout
    stages = [["decoder"] * count for count in layout.layers_by_chunk(spec.layers)]
    stages[0].insert(0, "embedding")
    stages[-1].append("loss")
    return TransformerConfig(
        num_layers=spec.layers,
        hidden_size=spec.hidden,
        ffn_hidden_size=spec.ffn,
        num_attention_heads=spec.heads,
        num_query_groups=spec.kv_heads,
        kv_channels=spec.head_dim,
        normalization="RMSNorm",
        layernorm_epsilon=spec.norm_eps,
        layernorm_zero_centered_gamma=spec.zero_centered_norms,
        # Megatron then sums their gradients over the TP ranks, which is wrong for split norms.
        qk_layernorm=any(type(block) is HeadNorms for block in spec.block_counts),
        attention_output_gate=any(type(block) is GatedAttention for block in spec.block_counts),
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        add_qkv_bias=spec.qkv_bias,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        # cuDNN or an error: Transformer Engine's fallback can mask packs wrongly.
        attention_backend=AttnBackend.fused,
        perform_initialization=False,
        params_dtype=backend.dtype,
        pipeline_dtype=backend.dtype,
        bf16=backend.dtype == torch.bfloat16,
        gradient_accumulation_fusion=True,
        # Stops Megatron dividing by micro-batches and ranks: our token weights hold every count.
        calculate_per_token_loss=True,
        tensor_model_parallel_size=layout.tp,
        sequence_parallel=layout.sequence_parallel,
        context_parallel_size=layout.cp,
        pipeline_model_parallel_size=layout.pp,
        virtual_pipeline_model_parallel_size=layout.vpp if layout.vpp > 1 else None,
        pipeline_model_parallel_layout=stages if layout.pp > 1 else None,
        variable_seq_lengths=True,
        moe_token_dispatcher_type="alltoall",  # the default refuses variable lengths, MoE or not
        batch_p2p_comm=False,  # batched, an interleaved PP2 swaps activations with gradients
        **(_FP8 if backend.fp8 else {}),
    )


def match_table(
    chunks: Sequence[Trunk], spec: ModelSpec, layout: Layout
) -> list[tuple[Entry, Tensor]]:
    """Each parameter of this rank with its entry. Both copies of a tied matrix have the same."""
    table = {entry.parameter: entry for entry in weight_table(spec, layout)}
    table.setdefault("output_layer.weight", table["embedding.word_embeddings.weight"])
    matched = []
    for chunk in chunks:
        for name, parameter in chunk.named_parameters():
            matched.append((table[_name_in_table(chunk, name)], parameter))
    return matched


def _name_in_table(chunk: Trunk, name: str) -> str:
    """A parameter's name in the whole model. A chunk counts its own layers from 0."""
    in_layer = re.fullmatch(r"decoder\.layers\.(\d+)\.(.*)", name)
    if not in_layer:
        return name
    index, rest = in_layer.groups()
    number = chunk.decoder.layers[int(index)].layer_number - 1
    return f"decoder.layers.{number}.{_FUSED_NORMS.get(rest, rest)}"


@torch.no_grad()
def load_shards(
    parameters: Sequence[tuple[Entry, Tensor]], files: StoredWeights, place: Place
) -> None:
    """Fills the parameters from the files. It reads only this rank's slices, one at a time."""
    for entry, parameter in parameters:
        if entry.shard_length:
            # Megatron sets this only when it initialises a weight. Unmarked shards would count
            # as copies, and all but the first would be missing from the gradient norm.
            parameter.tensor_model_parallel = True  # type: ignore[attr-defined]
        parameter.zero_()  # vocabulary padding
        for piece in held(entry, place):
            if piece.name.startswith("score.") and piece.name not in files:
                continue  # a fresh value head is 0, so its first values add no noise
            values = files[piece.name].open()[in_tensor(entry, piece)]
            parameter[in_shard(entry, piece)].copy_(values)
