"""DeepSeek's multi-head latent attention."""

from dataclasses import dataclass
from functools import cached_property

from megarl.cluster.layout import Layout
from megarl.models.blocks.attention import Attention
from megarl.models.blocks.block import Activations, Block, Cache, PassSettings, Traffic
from megarl.models.entry import Entry, replicated, split

LATENT_NORM_EPS = 1e-6  # transformers gives the latents' norms this, whatever the config says


@dataclass(frozen=True)
class Latent:
    """The sizes of latent attention."""

    query_rank: int  # 0: queries come straight from the hidden state
    kv_rank: int
    plain_dim: int  # the channels of a head's query and key that RoPE leaves alone
    rotary_dim: int  # those that it turns. All heads share this part of the key
    value_dim: int
    yarn_weight: float = 0.0  # of YaRN's factor in the scale of the scores

    @property
    def key_dim(self) -> int:
        return self.plain_dim + self.rotary_dim


@dataclass(frozen=True)
class LatentAttention(Block):
    """Attention whose heads are expanded from narrow projections, which no TP rank splits."""

    hidden: int
    heads: int
    latent: Latent
    scale: float | None  # of the scores. None: 1 / sqrt(key_dim)

    @cached_property
    def expanded(self) -> Attention:
        """What the kernel computes. It needs the values padded to the keys' width."""
        return Attention(
            hidden=self.hidden,
            heads=self.heads,
            kv_heads=self.heads,
            head_dim=self.latent.key_dim,
            qkv_bias=False,
            output_bias=False,
            scale=self.scale,
            window=None,
            rope="none",
        )

    def entries(self, layout: Layout) -> list[Entry]:
        latent = self.latent
        tp = layout.tp
        query_rows = self.heads * latent.key_dim
        kv_rows = self.heads * (latent.plain_dim + latent.value_dim)
        latent_rows = latent.kv_rank + latent.rotary_dim
        entries = [
            replicated("kv_down.weight", "kv_a_proj_with_mqa.weight", (latent_rows, self.hidden)),
            replicated("kv_norm.weight", "kv_a_layernorm.weight", (latent.kv_rank,)),
            split("kv_up.weight", "kv_b_proj.weight", (kv_rows, latent.kv_rank), 0, tp),
            split(
                "linear_proj.weight",
                "o_proj.weight",
                (self.hidden, self.heads * latent.value_dim),
                1,
                tp,
            ),
        ]
        if latent.query_rank:
            entries += [
                replicated("q_down.weight", "q_a_proj.weight", (latent.query_rank, self.hidden)),
                replicated("q_norm.weight", "q_a_layernorm.weight", (latent.query_rank,)),
                split("q_up.weight", "q_b_proj.weight", (query_rows, latent.query_rank), 0, tp),
            ]
        else:
            entries.append(split("q_up.weight", "q_proj.weight", (query_rows, self.hidden), 0, tp))
        return [entry.prefixed("self_attention.", "self_attn.") for entry in entries]

    @cached_property
    def replicated_parameters(self) -> int:
        return self._narrow_width * self.hidden

    @property
    def _narrow_width(self) -> int:
        return self.latent.query_rank + self.latent.kv_rank + self.latent.rotary_dim

    def flops(self, tokens: int) -> float:
        """The padding of the values doesn't count."""
        scores = self.heads * (self.latent.key_dim + self.latent.value_dim) * tokens**2
        return super().flops(tokens) + scores

    def idle_flops(self, tokens: int, layout: Layout) -> float:
        padding = self.heads * (self.latent.key_dim - self.latent.value_dim) * tokens**2
        return padding + self.expanded.idle_flops(tokens, layout)

    def activations(self, settings: PassSettings) -> Activations:
        expanded = self.expanded.activations(settings)
        heads = self.heads / settings.layout.tp
        narrow = 2 * settings.stream(self._narrow_width)  # before and after their norms
        # Without its padding, the output is a copy. With CP, `expanded` has counted a wider one.
        output = heads * self.latent.value_dim if settings.layout.cp == 1 else 0
        projections = heads * (2 * self.latent.key_dim + self.latent.value_dim)
        return expanded._replace(
            kept=expanded.kept + narrow + output,
            forward_peak=expanded.forward_peak + projections + 4 * heads * self.latent.key_dim,
            backward_peak=expanded.backward_peak + projections,
        )

    def traffic(self, layout: Layout) -> Traffic:
        gathered = self._narrow_width + (0 if self.latent.query_rank else self.hidden)
        return self.expanded.traffic(layout)._replace(tp=gathered + self.hidden)

    def cache(self, engine_tp: int) -> Cache:
        """Every rank of an engine keeps the whole latent."""
        return Cache(self.latent.kv_rank + self.latent.rotary_dim, None)

    def split_problem(self, tp: int) -> str | None:
        return self.expanded.split_problem(tp)

    def layout_problem(self, layout: Layout) -> str | None:
        return self.expanded.layout_problem(layout)
