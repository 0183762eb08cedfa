"""A mixture of experts in the place of a layer's MLP."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from megarl.cluster.layout import Layout
from megarl.models.blocks.block import Activations, Block, PassSettings, Traffic
from megarl.models.blocks.mlp import MLP
from megarl.models.entry import Entry, Run, Shape, Stack, interleaved, replicated, split

ROW_ALIGNMENT = 8  # numbers. A grouped product needs rows of a multiple of 16 bytes
# A rank's experts take at most this many times the rows of an even load at once. A layer whose
# routing would give a rank more runs in several rounds.
MAX_LOAD = 2
ROW_BYTES = 40  # of the indices and the router's weight that a row keeps for the backward pass
LOGIT_BYTES = 4
LOAD_SPREAD = 0.5  # assumed: the standard deviation of an expert's load, over its mean


@dataclass(frozen=True)
class Router:
    """The rule by which a token's experts are chosen and weighted."""

    experts: int
    top_k: int
    normalized: bool  # whether a token's weights are divided by their sum
    # With sigmoid scores, a frozen bias takes part in the choice, but not in the weights.
    scores: Literal["softmax", "sigmoid"] = "softmax"
    scale: float = 1.0  # of the weights
    groups: int = 1  # of consecutive experts. A group scores the sum of its best two
    top_groups: int = 1  # the groups from which a token's experts come
    biased: bool = False  # whether its logits have a trained bias


@dataclass(frozen=True)
class ExpertNames:
    """A family's names for the tensors of a mixture, relative to the layer.

    A name without `{expert}` is one tensor for all experts. Then `gate` and `up` are the same
    tensor, with the gate's rows first.
    """

    router: str = "mlp.gate.weight"
    gate: str = "mlp.experts.{expert}.gate_proj.weight"
    up: str = "mlp.experts.{expert}.up_proj.weight"
    down: str = "mlp.experts.{expert}.down_proj.weight"
    choice_bias: str = "mlp.gate.e_score_correction_bias"
    shared: str = "mlp.shared_experts"
    shared_gate: str | None = None  # None: the shared expert's output is added as it is


@dataclass(frozen=True)
class Experts(Block):
    """SwiGLU experts behind a router, and perhaps a shared expert that every token passes."""

    hidden: int
    width: int  # of one expert
    router: Router
    shared_width: int  # 0: there is no shared expert
    names: ExpertNames

    recomputed = True

    @property
    def shared(self) -> MLP | None:
        """The shared expert. TP ranks split it, as they do a dense MLP."""
        if not self.shared_width:
            return None
        return MLP(self.hidden, self.shared_width, self.names.shared, "mlp.shared")

    def entries(self, layout: Layout) -> list[Entry]:
        experts = self.router.experts
        entries = [
            replicated("mlp.router.weight", self.names.router, (experts, self.hidden)),
            self._stacked(self._gate_and_up(layout.etp), layout),
            self._stacked(self._down(layout.etp), layout),
        ]
        if self.router.biased:
            name = self.names.router.removesuffix("weight") + "bias"
            entries.append(replicated("mlp.router.bias", name, (experts,)))
        if self.router.scores == "sigmoid":
            bias = replicated("mlp.router.choice_bias", self.names.choice_bias, (experts,))
            entries.append(replace(bias, buffer=True))
        if self.shared:
            entries += self.shared.entries(layout)
            if self.names.shared_gate:
                shape = (1, self.hidden)
                entries.append(replicated("mlp.shared_gate", self.names.shared_gate, shape))
        return entries

    def _gate_and_up(self, etp: int) -> Entry:
        """Of one expert. Each ETP rank has its gate rows, and then its up rows."""
        parameter = "mlp.experts.gate_and_up"
        names = self.names
        if names.gate != names.up:
            shape: Shape = (self.width, self.hidden)
            return interleaved(parameter, {names.gate: shape, names.up: shape}, etp, etp)
        rows = self.width // etp
        runs = [
            Run(names.gate, half + rank * rows, rows)
            for rank in range(etp)
            for half in (0, self.width)
        ]
        return Entry(parameter, {names.gate: (2 * self.width, self.hidden)}, runs, 0, 2 * rows)

    def _down(self, etp: int) -> Entry:
        """Of one expert."""
        return split("mlp.experts.down", self.names.down, (self.hidden, self.width), 1, etp)

    def _stacked(self, one_expert: Entry, layout: Layout) -> Entry:
        experts = self.router.experts
        is_fused = "{expert}" not in self.names.down
        if is_fused:
            shapes = {name: (experts, *shape) for name, shape in one_expert.shapes.items()}
        else:
            shapes = {
                name.format(expert=expert): shape
                for expert in range(experts)
                for name, shape in one_expert.shapes.items()
            }
        stack = Stack(experts, experts // layout.ep, is_fused)
        return replace(one_expert, shapes=shapes, stack=stack)

    @cached_property
    def expert_parameters(self) -> int:
        return 3 * self.hidden * self.width * self.router.experts

    @cached_property
    def replicated_parameters(self) -> int:
        shared_gates = 1 if self.shared and self.names.shared_gate else 0
        return (self.router.experts + shared_gates) * self.hidden

    def flops(self, tokens: int) -> float:
        return 2 * (self.parameters - self.expert_parameters) * tokens + self._expert_flops(tokens)

    def _expert_flops(self, tokens: int) -> float:
        """Only a token's own experts count."""
        return 2 * 3 * self.hidden * self.width * self.router.top_k * tokens

    def idle_flops(self, tokens: int, layout: Layout) -> float:
        """The busiest EP rank's excess, as the largest of `ep` sums of independent loads."""
        local = self.router.experts / layout.ep
        excess = LOAD_SPREAD * math.sqrt(2 * math.log(layout.ep) / local)
        return excess * self._expert_flops(tokens)

    def activations(self, settings: PassSettings) -> Activations:
        """At the heaviest load that a rank takes at once, so that no routing needs more."""
        layout = settings.layout
        top_k = self.router.top_k
        local = self.router.experts // layout.ep
        width = self.width / layout.etp
        # A rank brings 1 / tp of the tokens to an exchange, which has ep x etp such ranks.
        rows = min(MAX_LOAD * top_k, layout.ep * min(top_k, local)) * layout.etp / layout.tp
        arrived = 0.0
        if layout.exchanges_tokens:
            arrived = min(layout.ep * layout.etp / layout.tp, rows) * self.hidden

        routing_bytes = rows * ROW_BYTES + self.router.experts * LOGIT_BYTES
        routing = routing_bytes / (4 if settings.float32 else 2)
        inner = arrived + rows * 2 * width + routing  # a row keeps its gate and up
        forward_peak = 2 * arrived + rows * (self.hidden + 3 * width)
        backward_peak = 2 * arrived + rows * (self.hidden + width)
        stream = settings.stream(self.hidden)
        if self.shared:
            shared = self.shared.activations(settings)
            inner += shared.recomputed
            if self.names.shared_gate:  # whose product keeps the shared expert's output
                inner += stream
            forward_peak = max(forward_peak, shared.forward_peak)
            backward_peak = max(backward_peak, shared.backward_peak)
        return Activations(
            kept=stream + inner,
            recomputed=inner,
            forward_peak=forward_peak,
            backward_peak=backward_peak,
            weight_gradient=local * 2 * width * self.hidden,
        )

    def traffic(self, layout: Layout) -> Traffic:
        """TP's is the shared expert's, and what its ranks gather without sequence parallelism."""
        tp = 2 * self.hidden if self.shared else 0
        if not layout.sequence_parallel:
            tp += self.hidden
        # A token goes to each rank that has any of its experts, and comes back.
        experts = self.router.experts
        elsewhere = experts - experts // layout.ep
        misses = math.comb(elsewhere, self.router.top_k) / math.comb(experts, self.router.top_k)
        copies = layout.ep * layout.etp * (1 - misses)
        return Traffic(tp=tp, experts=2 * self.hidden * copies / layout.tp)

    def split_problem(self, tp: int) -> str | None:
        if self.shared_width % tp:
            return f"can't split this model's shared expert, of width {self.shared_width}"
        return None

    def layout_problem(self, layout: Layout) -> str | None:
        if self.router.experts % layout.ep:
            return (
                f"parallel.ep={layout.ep} can't split this model's {self.router.experts} experts."
            )
        if self.width % (layout.etp * ROW_ALIGNMENT):
            most = math.gcd(self.width // ROW_ALIGNMENT, layout.ranks)
            return (
                f"parallel.etp={layout.etp} can't split this model's experts, of width "
                f"{self.width}, into multiples of {ROW_ALIGNMENT}. It must divide {most}."
            )
        return None


@dataclass(frozen=True)
class ClampedExperts(Experts):
    """gpt-oss's experts, with biases and another activation: `kernels.experts_torch` has it.

    The biases are small, so every rank holds all of them. In the first, an expert's gate and up
    neurons alternate.
    """

    limit: float

    def entries(self, layout: Layout) -> list[Entry]:
        experts = self.router.experts
        return [
            *super().entries(layout),
            replicated(
                "mlp.experts.inner_bias", "mlp.experts.gate_up_proj_bias", (experts, 2 * self.width)
            ),
            replicated("mlp.output_bias", "mlp.experts.down_proj_bias", (experts, self.hidden)),
        ]

    @property
    def _biases(self) -> int:
        return self.router.experts * (2 * self.width + self.hidden)

    @cached_property
    def replicated_parameters(self) -> int:
        return self.router.experts * self.hidden + self._biases

    def flops(self, tokens: int) -> float:
        return super().flops(tokens) - 2 * self._biases * tokens
