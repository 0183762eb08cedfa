"""The engine that needs no GPU: transformers, in batches, with a KV cache."""

import inspect
import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from transformers import AutoConfig, DynamicCache

from megarl.data.image_packing import image_positions
from megarl.data.image_processor import Placed
from megarl.data.sample import Finish, Key, Routes
from megarl.engines.engine import Output, Request, Sampling
from megarl.engines.expert_names import expert_tensor, transformers_name
from megarl.engines.experts import EngineExperts
from megarl.engines.fp8 import Fp8Experts, Fp8Matrices
from megarl.engines.transformers_experts import EmbeddedExperts
from megarl.engines.transformers_images import auto_class, memory_name, with_images
from megarl.errors import RunError
from megarl.memory import kv_cache
from megarl.memory.workload import EMBEDDED_CACHE
from megarl.models.plain_delta_rule import use_plain_delta_rule
from megarl.models.spec import ModelSpec
from megarl.models.table import tensor_shapes
from megarl.models.tile_positions import keep_tile_positions_exact
from megarl.reshard.engine_cuts import projection_cuts
from megarl.reshard.expert_weights import ExpertShard, ExpertUpdate

MAX_BATCH = 128
_PADDING = -1  # marks the positions before a prompt that is shorter than its batch


@dataclass
class _Running:
    """A request in the current batch, and what it has generated."""

    request: Request
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    tokens_returned: int = 0
    routes: list[Routes] = field(default_factory=list)  # not yet returned

    def take_output(self, finish: Finish | None) -> Output:
        """Returns the tokens that no earlier output had."""
        start = self.tokens_returned
        self.tokens_returned = len(self.ids)
        routes = np.concatenate(self.routes) if self.routes else None
        self.routes = []
        return Output(self.request.key, self.ids[start:], self.logprobs[start:], finish, routes)


def distribution(logits: Tensor, sampling: Sampling) -> Tensor:
    """Log-probs after temperature, then top-k, then top-p, which is vLLM's order."""
    logits = logits.float() / (sampling.temperature or 1.0)
    if sampling.top_k is not None and sampling.top_k < len(logits):
        lowest_kept = logits.topk(sampling.top_k).values[-1]
        logits = logits.masked_fill(logits < lowest_kept, -math.inf)
    if sampling.top_p < 1:
        probabilities, tokens = logits.softmax(0).sort(descending=True, stable=True)
        mass_before = probabilities.cumsum(0) - probabilities
        logits[tokens[mass_before >= sampling.top_p]] = -math.inf
    return logits.log_softmax(0)


class EmbeddedEngine:
    """An `Engine` that runs a transformers model.

    Every rank has the whole model, except that a replica's ranks split the experts. A batch runs
    to its end before the next one starts.
    """

    tokens_per_step = 1

    def __init__(
        self,
        spec: ModelSpec,
        dtype: torch.dtype,
        device: torch.device,
        shard: ExpertShard | None = None,
        replica: dist.ProcessGroup | None = None,
        records_routes: bool = True,
        fp8_tp: int | None = None,
    ) -> None:
        """Of the experts it holds `shard`, or all. The ranks of `replica` hold the rest.

        With `fp8_tp`, it rounds its matrices to FP8 as a replica of so many of vLLM's ranks does.
        """
        config = AutoConfig.for_model(**spec.engine_config())
        with device:
            self._model = auto_class(spec).from_config(config, dtype=dtype).eval()
        keep_tile_positions_exact(self._model)
        use_plain_delta_rule()
        tensors = self._model.state_dict()
        self._weights = {
            name: tensors[memory_name(spec, transformers_name(name))]
            for name in tensor_shapes(spec)
            if not expert_tensor(name)
        }
        self._all_weights = list(self._weights.values())
        self._fp8 = None
        if fp8_tp:
            self._fp8 = Fp8Matrices.emulated(self._weights, projection_cuts(spec, fp8_tp))
        self._experts = None
        self._recorder = None
        if spec.router:
            shard = shard or ExpertShard(range(spec.router.experts), range(spec.expert_ffn))
            layers = EmbeddedExperts(self._model, spec, shard, replica)
            self._experts = (Fp8Experts if fp8_tp else EngineExperts)(layers.weights)
            self._recorder = layers if records_routes else None
            for stacked in layers.weights.layers.values():
                self._all_weights += stacked
        self._caches = spec.caches(1)
        self._itemsize = dtype.itemsize
        # Without a config every layer gets plain keys and values, and forgets none.
        self._cache_config = config if spec.delta_layers else None
        self._device = device
        # transformers renamed this argument within 5.x.
        parameters = inspect.signature(self._model.forward).parameters
        self._cache_argument = "cache" if "cache" in parameters else "past_key_values"
        self._waiting: dict[Key, Request] = {}
        self._batch: list[_Running] = []
        self._cache = DynamicCache()
        self._attention_mask = torch.empty(0, 0)
        self._has_mrope = bool(spec.tower and spec.tower.axes)
        self._lags = torch.empty(0, 1)  # by which images have put each row's positions behind

    def submit(self, request: Request) -> None:
        self._waiting[request.key] = request

    @torch.no_grad()
    def step(self) -> list[Output]:
        if self.idle():
            return []
        if self._batch:
            logits = self._decode()
        else:
            self._fill_batch()
            logits = self._prefill()

        outputs = []
        unfinished_rows = []
        logits = logits.cpu()
        for row, running in enumerate(self._batch):
            finish = _draw_token(running, logits[row])
            if finish:
                outputs.append(running.take_output(finish))
            else:
                unfinished_rows.append(row)
        self._keep_rows(unfinished_rows)
        return outputs

    def abort(self, keys: Collection[Key]) -> list[Output]:
        outputs = []
        for key in keys:
            if key in self._waiting:
                del self._waiting[key]
                outputs.append(Output(key, [], [], None))
        remaining_rows = []
        for row, running in enumerate(self._batch):
            if running.request.key in keys:
                outputs.append(running.take_output(None))
            else:
                remaining_rows.append(row)
        self._keep_rows(remaining_rows)
        return outputs

    def flush(self) -> list[Output]:
        return [running.take_output(None) for running in self._batch]

    def idle(self) -> bool:
        return not self._batch and not self._waiting

    def sleep(self) -> None:
        for weight in self._all_weights:
            weight.untyped_storage().resize_(0)

    def unmapped(self) -> int:
        return 0

    def load_weights(
        self, buckets: Iterable[dict[str, Tensor]], experts: ExpertUpdate | None = None
    ) -> None:
        for weight in self._all_weights:
            storage = weight.untyped_storage()
            if storage.size() == 0:  # freed by `sleep`
                storage.resize_(weight.nbytes)
        if self._experts:
            buckets = self._experts.load(buckets, experts)
        missing = dict(self._weights)
        if self._fp8:
            buckets = self._fp8.load(buckets)
            missing = {name: weight for name, weight in missing.items() if name not in self._fp8}
        for bucket in buckets:
            for name, tensor in bucket.items():
                missing.pop(name).copy_(tensor)
        if missing:
            raise RunError(f"The weight sync left out {next(iter(missing))}.")

    def wake(self) -> None:
        """Does nothing, because each batch allocates its own KV cache."""

    def holds(self, name: str, tensor: Tensor) -> bool:
        named = expert_tensor(name)
        if named and self._experts:
            return self._experts.holds(named, tensor)
        if self._fp8 and name in self._fp8:
            return self._fp8.holds(name, tensor)
        weight = self._weights[name]
        return weight.equal(tensor.to(weight.dtype))  # a router may be kept in float32

    def _fill_batch(self) -> None:
        """Starts a batch with as many waiting requests as the KV cache holds, and at least one."""
        longest = 0
        for request in list(self._waiting.values())[:MAX_BATCH]:
            longest = max(longest, len(request.ids) + request.sampling.max_tokens)
            row_bytes = kv_cache.whole(self._caches, longest) * self._itemsize
            cache_bytes = (len(self._batch) + 1) * row_bytes
            if self._batch and cache_bytes > EMBEDDED_CACHE:
                break
            del self._waiting[request.key]
            self._batch.append(_Running(request))

    def _prefill(self) -> Tensor:
        """Reads the batch's prompts, and returns the logits of each row's first token."""
        prompts = [running.request.ids for running in self._batch]
        width = max(len(ids) for ids in prompts)
        padded = [np.pad(ids, (width - len(ids), 0), constant_values=_PADDING) for ids in prompts]
        # The rows of a group share a prompt, which is computed once.
        requests = [running.request for running in self._batch]
        keys = [[image.key for image in request.images] for request in requests]
        told_apart = np.column_stack([padded, [keys.index(own) for own in keys]])
        _, firsts, inverse = np.unique(told_apart, axis=0, return_index=True, return_inverse=True)
        unique = np.array(padded)[firsts]
        images = [
            [image.shifted(width - len(prompts[row])) for image in requests[row].images]
            for row in firsts
        ]
        unique_prompts = torch.from_numpy(unique).to(self._device).long()
        prompt_of_row = torch.from_numpy(inverse).to(self._device).long().flatten()
        self._cache = DynamicCache(config=self._cache_config)
        self._attention_mask = unique_prompts != _PADDING
        logits = self._forward(unique_prompts.clamp(min=0), images)
        if self._recorder:
            routes = self._recorder.last_routes(len(unique))
            for running, prompt in zip(self._batch, inverse.flatten(), strict=True):
                running.routes.append(routes[prompt, -len(running.request.ids) :])
        self._select_cache_rows(prompt_of_row)
        return logits[prompt_of_row]

    def _decode(self) -> Tensor:
        """Reads each row's last token, and returns the logits of its next one."""
        self._attention_mask = torch.nn.functional.pad(self._attention_mask, (0, 1), value=True)
        last_tokens = [running.ids[-1:] for running in self._batch]
        logits = self._forward(torch.tensor(last_tokens, device=self._device))
        if self._recorder:
            routes = self._recorder.last_routes(len(self._batch))
            for running, own in zip(self._batch, routes, strict=True):
                running.routes.append(own)
        return logits

    def _forward(self, ids: Tensor, images: Sequence[Sequence[Placed]] = ()) -> Tensor:
        """`images` has those of each prompt, and is empty after the prompts."""
        positions = (self._attention_mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        if self._has_mrope:
            positions = self._by_axis(positions, images)
        with with_images(self._model, ids, images) as inputs:
            output = self._model(
                **inputs,
                attention_mask=self._attention_mask,
                position_ids=positions,
                use_cache=True,
                logits_to_keep=1,
                **{self._cache_argument: self._cache},
            )
        return output.logits[:, -1]

    def _by_axis(self, positions: Tensor, images: Sequence[Sequence[Placed]]) -> Tensor:
        """M-RoPE's positions, [3, rows, tokens], from those that text would have."""
        if not images:
            return (positions - self._lags).expand(3, -1, -1)
        width = positions.shape[1] + 1  # with the first token of the response
        lags = [np.arange(width) - image_positions(width, own).T for own in images]
        by_axis = torch.from_numpy(np.stack(lags, axis=1)).to(self._device)
        self._lags = by_axis[0, :, -1:]
        return positions - by_axis[:, :, :-1]

    def _keep_rows(self, rows: list[int]) -> None:
        """Drops all other rows from the batch and from its KV cache."""
        if not rows:
            self._cache = DynamicCache()
        elif len(rows) < len(self._batch):
            self._select_cache_rows(torch.tensor(rows, device=self._device))
        self._batch = [self._batch[row] for row in rows]

    def _select_cache_rows(self, rows: Tensor) -> None:
        self._cache.reorder_cache(rows)
        self._attention_mask = self._attention_mask[rows]
        if self._has_mrope:
            self._lags = self._lags[rows]


def _draw_token(running: _Running, logits: Tensor) -> Finish | None:
    """Appends the next token to a response. Returns why the response ends, if it does."""
    request = running.request
    sampling = request.sampling
    logprobs = distribution(logits, sampling).numpy()
    scores = logprobs
    if sampling.temperature:
        # Gumbel noise by seed and position, so that no batch, rank or pause changes the draw.
        position = len(request.ids) + len(running.ids)
        random = np.random.default_rng([request.seed, position])
        scores = logprobs - np.log(random.standard_exponential(len(logprobs)))
    token = int(scores.argmax())
    running.ids.append(token)
    running.logprobs.append(float(logprobs[token]))
    if token in sampling.stop_ids:
        return "stop"
    if len(running.ids) >= sampling.max_tokens:
        return "length"
    return None
