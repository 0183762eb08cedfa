"""A model that runs packs through Megatron's pipeline schedule."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from megatron.core import tensor_parallel
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from megarl.cluster.groups import ProcessGroups
from megarl.data.packing import Pack
from megarl.errors import RunError
from megarl.kernels.chunks import chunk_rows
from megarl.kernels.head import Head
from megarl.kernels.head_torch import Factors
from megarl.models.attention import PackedAttention, Segments
from megarl.models.backend import Backend
from megarl.models.builders.mlp import FusedMLP
from megarl.models.entry import Entry, Weight
from megarl.models.gpt import build_chunks, load_shards, match_table
from megarl.models.ownership import Place
from megarl.models.recurrence import recurrence_of
from megarl.models.rotary import Rotary
from megarl.models.router import TopKRouter
from megarl.models.spec import ModelSpec
from megarl.models.stored import StoredWeights
from megarl.models.table import weight_table
from megarl.models.towers import TOWER
from megarl.monitor.progress import Advance, silent
from megarl.training.images import image_rows
from megarl.training.offload import Weights
from megarl.training.routes import Routes


class Network:
    """This rank's part of a model, without an optimizer."""

    backward_passes = 2  # what a backward pass counts as, in forward passes

    def __init__(
        self,
        spec: ModelSpec,
        files: StoredWeights,
        backend: Backend,
        groups: ProcessGroups,
        temperature: float,
        recompute: str = "none",
        load: bool = True,
    ) -> None:
        """Builds the model. Pass `load=False` for a learner, which loads into its own buffer."""
        self.spec = spec
        self.groups = groups
        self.device = groups.world.device
        self.dtype = backend.dtype
        self._temperature = temperature
        self.chunks = build_chunks(spec, backend, groups)
        self.set_recompute(recompute)
        self.parameters = match_table(self.chunks, spec, groups.layout)
        self.table = weight_table(spec, groups.layout)  # of all ranks' `parameters`
        self.frozen_tower: list[str] = []  # the names of its tensors, on every stage
        self._files = files
        self._rotary = Rotary(spec, self.device)
        self._sliding_rotary = None
        if spec.sliding_rope:
            self._sliding_rotary = Rotary(replace(spec, rope=spec.sliding_rope), self.device)
        self.routes = Routes(spec, groups, self.upload) if spec.router else None
        if load:
            self.load()

    @property
    def attention_kernels(self) -> list[str]:
        """Those of this stage's layers."""
        modules = (module for chunk in self.chunks for module in chunk.modules())
        return sorted({module.kernel for module in modules if isinstance(module, PackedAttention)})

    @property
    def has_fused_mlp(self) -> bool:
        modules = (module for chunk in self.chunks for module in chunk.modules())
        return any(isinstance(module, FusedMLP) for module in modules)

    def load(self) -> None:
        """Reads this rank's shard of each weight from the model's files."""
        load_shards(self.parameters, self._files, Place.of(self.groups))

    def read_unrounded(self, entry: Entry, parameter: Tensor) -> Tensor:
        """What `load` gives a parameter, in float32."""
        values = torch.empty_like(parameter, dtype=torch.float32)
        load_shards([(entry, values)], self._files, Place.of(self.groups))
        return values

    def place_weights(self, offloaded: bool) -> Weights:
        """Call this once, when the parameters have their final storage."""
        return Weights((parameter for _, parameter in self.parameters), offloaded, self.device)

    def model_shards(self) -> Sequence[tuple[Entry, Weight]]:
        """This rank's part of the weights that it computes with, for the engines."""
        return self.parameters

    def sum_partial_gradients(self) -> None:
        """Completes the gradients that Megatron doesn't. Its own parameters have none such."""

    def freeze_routers(self) -> None:
        """Call this before a learner takes the network."""
        for chunk in self.chunks:
            for module in chunk.modules():
                if isinstance(module, TopKRouter):
                    module.requires_grad_(False)

    def freeze_tower(self) -> None:
        """Call this before a learner takes the network."""
        self.frozen_tower = sorted(self.spec.tower.tensors) if self.spec.tower else []
        for entry, parameter in self.parameters:
            if entry.parameter.startswith(TOWER):
                parameter.requires_grad_(False)

    def set_recompute(self, mode: str) -> None:
        self.recompute = mode
        for chunk in self.chunks:
            chunk.set_recompute(mode)

    def head(self, estimator: str = "k3") -> Head:
        """The fused head over this rank's part of the vocabulary. On the last stage only."""
        weight = self.chunks[-1].head_weight.detach()
        first_token = self.groups.tp.rank() * len(weight)
        rows = chunk_rows(len(weight), weight.is_cuda, self.groups.layout.cp)
        unpadded = weight[: self.spec.vocab - first_token]
        temperature = self._temperature * self.spec.logit_divisor
        return Head(unpadded, temperature, estimator, first_token, self.groups.tp, rows)

    def head_grad(self) -> Tensor | None:
        """Where the head adds its weight's gradient. None if that weight is frozen."""
        weight = self.chunks[-1].head_weight
        if not weight.requires_grad:
            return None
        return weight.main_grad[: len(self.head().weight)]  # type: ignore[attr-defined]

    def values(self, hidden: Tensor) -> Tensor:
        """A critic's value for each hidden row. On the last stage only."""
        head = self.chunks[-1].output_layer
        return hidden.float() @ head.weight[0].float() + head.bias.float()

    @torch.no_grad()
    def copy_from(self, other: "Network") -> None:
        for (_, own), (_, theirs) in zip(self.parameters, other.parameters, strict=True):
            own.copy_(theirs)

    @torch.no_grad()
    def score(self, packs: Sequence[Pack], column: str, advance: Advance = silent) -> None:
        """Adds each row's log-prob, or a critic's value, to the packs of the last stage."""
        results = []

        def finish(pack: Pack, hidden: Tensor) -> Tensor:
            if self.spec.values:
                scores = self.values(hidden)
            else:
                scores = self.head().score(hidden, self.upload(pack.targets)).logprobs
            results.append((pack, scores.to("cpu", non_blocking=True)))
            return scores

        self.run(self.chunks, packs, finish, advance)
        self.wait()
        for pack, scores in results:
            pack.columns[column] = scores.numpy().copy()  # frees the pinned buffer

    @torch.no_grad()
    def factors(self, packs: Sequence[Pack]) -> list[Factors]:
        """Each pack's logits as their two factors, on the last stage."""
        results = []

        def finish(pack: Pack, hidden: Tensor) -> Tensor:
            results.append(Factors(hidden, self.head().weight))
            return hidden

        self.run(self.chunks, packs, finish, silent)
        return results

    def run(
        self,
        modules: Sequence[torch.nn.Module],
        packs: Sequence[Pack],
        finish: Callable[[Pack, Tensor], Tensor],
        advance: Advance,
    ) -> None:
        """Runs the packs forward, and in grad mode backward too.

        On the last stage, `finish` turns a pack's hidden rows into its loss.
        """

        is_first_stage = self.groups.pp.rank() == 0

        def forward(queue: Iterator[Pack], module: torch.nn.Module) -> tuple[Tensor, Any]:
            pack = next(queue)
            segments = self._segments(pack, has_tower=module is modules[0] and is_first_stage)
            tokens = self.upload(pack.tokens).long()[None]
            output = module(tokens, None, None, packed_seq_params=segments)
            if self.routes and segments.routing:
                self.routes.record(pack, segments.routing)
            if module is modules[-1]:
                advance(1)

            def loss(hidden: Tensor) -> tuple[Tensor, int, None]:
                # Megatron rescales a loss that comes without a token count; the count is unused.
                return finish(pack, self._rows(hidden, pack)), 0, None

            return output, loss

        get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=[iter(packs) for _ in modules],
            model=list(modules),
            num_microbatches=len(packs),
            seq_length=1,  # unused: stages announce each pack's length
            micro_batch_size=1,
            forward_only=not torch.is_grad_enabled(),
        )
        if self.routes:
            self.routes.store_recorded()

    def wait(self) -> None:
        """Waits for the passes, but not for weights on their way from the host."""
        if self.device.type == "cuda":
            torch.cuda.current_stream().synchronize()

    def upload(self, array: np.ndarray) -> Tensor:
        """The array on the model's device. The host doesn't wait for the copy."""
        tensor = torch.from_numpy(array)
        if self.device.type == "cpu":
            return tensor
        return tensor.pin_memory().to(self.device, non_blocking=True)

    def _segments(self, pack: Pack, has_tower: bool = False) -> Segments:
        """What the layers need to know of the pack."""
        heads = self.spec.delta_heads
        sliding = self._sliding_rotary
        if pack.images and self.spec.tower is None:
            raise RunError(f"A {self.spec.family} critic or teacher can't see an episode's image.")
        positions = pack.positions
        if pack.images and pack.images.positions is not None:
            positions = pack.images.positions
        return Segments(
            self.upload(pack.bounds),
            np.diff(pack.bounds).tolist(),
            self.upload(pack.keys),
            self.upload(pack.key_bounds),
            np.diff(pack.key_bounds).tolist(),
            *self._rotary(self.upload(positions)),
            routing=self.routes.routing(pack) if self.routes else None,
            recurrence=recurrence_of(pack, heads.taps, self.upload) if heads else None,
            sliding_cos_sin=sliding(self.upload(pack.positions)) if sliding else None,
            images=image_rows(pack, self.groups, self.upload) if has_tower else None,
        )

    def _rows(self, hidden: Tensor, pack: Pack) -> Tensor:
        """The rows that the head scores. Backward sums the vocabulary shards' gradients."""
        sharded = not self.spec.values  # every TP rank has the whole value head
        if self.groups.layout.sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(
                hidden, sharded, self.groups.tp
            )
        elif sharded:
            hidden = tensor_parallel.copy_to_tensor_model_parallel_region(hidden, self.groups.tp)
        return hidden.squeeze(1).index_select(0, self.upload(pack.rows))
