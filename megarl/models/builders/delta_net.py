"""A gated delta net in the slot of Megatron's attention. Megatron's own takes no packs or CP."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.transformer_layer import TransformerLayerSubmodules
from torch import Tensor
from torch.nn.functional import pad, softplus
from torch.utils.checkpoint import checkpoint

from megarl.kernels.delta_rule import Bounds, convolve, delta_rule, gated_norm
from megarl.models.attention import Segments
from megarl.models.blocks.delta_net import DeltaNet
from megarl.models.builders.kit import Kit, bound
from megarl.models.recurrence import Recurrence
from megarl.models.ulysses import Ulysses


class _Permute(torch.autograd.Function):
    """index_select of each row once, whose gradient needs no atomic additions."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.inverse = inverse
        return x.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.index_select(0, ctx.inverse), None, None


class PackedDeltaNet(torch.nn.Module):
    """A TP rank's key heads. Between the projections, CP ranks trade tokens for a share of them."""

    def __init__(
        self, config: TransformerConfig, block: DeltaNet, kit: Kit, linear_qkv: type, **_: Any
    ) -> None:
        super().__init__()
        heads = block.heads
        self._heads = heads
        self.recomputes = False  # the convolution and the delta rule, in the backward pass
        self._eps = config.layernorm_epsilon
        self._tp_group = kit.tp_group
        self._key_heads = heads.key_heads // kit.tp_group.size()
        self._ulysses = Ulysses(self._key_heads, self._key_heads, kit.groups.cp)

        options = {"config": config, "bias": False, "is_expert": False, "tp_group": kit.tp_group}
        self.linear_qkv = linear_qkv(
            block.hidden,
            block.projection_rows(kit.tp_group.size()) * kit.tp_group.size(),
            init_method=config.init_method,
            gather_output=False,
            skip_bias_add=False,
            **options,
        )
        self.linear_proj = kit.row_linear(
            heads.key_heads * heads.width("v"),
            block.hidden,
            init_method=config.output_layer_init_method,
            input_is_parallel=True,
            skip_bias_add=True,
            **options,
        )

        def parameter(*shape: int) -> torch.nn.Parameter:
            device = kit.groups.world.device
            return torch.nn.Parameter(torch.empty(shape, dtype=config.params_dtype, device=device))

        self.convolution = parameter(self._key_heads * heads.width("qkv"), 1, heads.taps)
        self.a_log = parameter(self._key_heads * heads.group)
        self.dt_bias = parameter(self._key_heads * heads.group)
        self.norm = parameter(heads.value_dim)

    def forward(self, hidden: Tensor, packed_seq_params: Segments, **_: Any) -> tuple[Tensor, None]:
        """`hidden` is [tokens, 1, hidden]."""
        heads = self._heads
        projected, _bias = self.linear_qkv(hidden)
        unpadded = projected[:, 0, : self._key_heads * heads.width("qkvbaz")]
        by_head = unpadded.unflatten(1, (self._key_heads, -1))
        x, z = by_head.split([heads.width("qkvba"), heads.width("z")], 2)
        # A copy, because a view would keep the whole projection until the backward pass.
        z = z.contiguous().view(len(z), -1, heads.value_dim)
        assert packed_seq_params.recurrence
        output = self._mix(self._ulysses.share_of_heads(x), packed_seq_params.recurrence)
        output = self._ulysses.to_tokens(output).reshape(z.shape)
        # All heads share the norm's weight, so its gradient is summed over the TP ranks.
        norm = tensor_parallel.copy_to_tensor_model_parallel_region(
            self.norm.float(), self._tp_group
        )
        output = gated_norm(output, z, norm, self._eps)
        return self.linear_proj(output.reshape(len(z), 1, -1))

    def _mix(self, x: Tensor, recurrence: Recurrence) -> Tensor:
        """The output for a whole pack. Both are [tokens, this rank's key heads, channels]."""
        heads = self._heads
        qkv, b, a = x.split([heads.width("qkv"), heads.group, heads.group], 2)
        steps = softplus(a.flatten(1).float() + self._own(self.dt_bias))
        g = -self._own(self.a_log).float().exp() * steps
        inputs = [qkv.contiguous().flatten(1), g, b.flatten(1).sigmoid()]
        shared = recurrence.shared
        if shared:
            inputs = [_Permute.apply(each, shared.order, shared.inverse) for each in inputs]
        read = self._read_pack
        # Very short responses would keep more in their states than the plan allows for.
        state_bytes = 4 * g.shape[1] * heads.width("k") * heads.value_dim
        if self.recomputes or (len(recurrence.bounds.host) - 1) * state_bytes > inputs[0].nbytes:
            read = partial(checkpoint, read, use_reentrant=False, preserve_rng_state=False)
        output = read(inputs, recurrence)
        if shared:
            output = _Permute.apply(output, shared.inverse, shared.order)
        return output.reshape(len(x), x.shape[1], -1)

    def _read_pack(self, inputs: Sequence[Tensor], recurrence: Recurrence) -> Tensor:
        """Reads any shared prompts, which come first, and then the rest from their states."""
        shared = recurrence.shared
        if shared is None:
            output, _ = self._read(inputs, recurrence.bounds)
            return output
        count = int(shared.bounds.host[-1])
        prompts, rest = zip(*(x.split([count, len(x) - count]) for x in inputs), strict=True)
        prompt_output, states = self._read(prompts, shared.bounds)
        # A first row of zeros stands for nothing before.
        states = pad(states, (0, 0, 0, 0, 0, 0, 1, 0))[shared.prompt]
        tails = pad(prompts[0], (0, 0, 1, 0))[shared.tails].mT.contiguous()
        rest_output, _ = self._read(rest, recurrence.bounds, tails, states)
        return torch.cat([prompt_output, rest_output])

    def _read(
        self,
        inputs: Sequence[Tensor],
        bounds: Bounds,
        tails: Tensor | None = None,
        states: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Runs the convolution and the delta rule. Returns the output and the last states."""
        heads = self._heads
        qkv, g, beta = inputs
        qkv = convolve(qkv, self._own(self.convolution)[:, 0], bounds, tails)
        widths = [heads.width(part) for part in "qkv"]
        q, k, v = qkv.unflatten(1, (-1, sum(widths))).split(widths, 2)
        v = v.reshape(len(v), -1, heads.value_dim)
        return delta_rule(q, k, v, g, beta, bounds, states)

    def _own(self, parameter: Tensor) -> Tensor:
        """The rows of this CP rank's key heads."""
        own = self._ulysses.own_heads
        rows = len(parameter) // self._key_heads
        return parameter[own.start * rows : own.stop * rows]


def build_delta_net(block: DeltaNet, slots: TransformerLayerSubmodules, kit: Kit) -> None:
    slots.input_layernorm, linear_qkv = kit.fuse(slots.input_layernorm)
    slots.self_attention = bound(PackedDeltaNet, block=block, kit=kit, linear_qkv=linear_qkv)
