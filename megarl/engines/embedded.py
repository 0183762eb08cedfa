"""The engine that needs no GPU: transformers, in batches, with a KV cache."""

import inspect
import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

from megarl.data.sample import Finish, Key
from megarl.engines.engine import Output, Request, Sampling
from megarl.errors import RunError
from megarl.memory import kv_cache
from megarl.memory.workload import EMBEDDED_CACHE
from megarl.models.spec import ModelSpec

MAX_BATCH = 128


@dataclass
class _Running:
    request: Request
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    given: int = 0

    def output(self, finish: Finish | None) -> Output:
        start, self.given = self.given, len(self.ids)
        return Output(self.request.key, self.ids[start:], self.logprobs[start:], finish)


def distribution(logits: Tensor, sampling: Sampling) -> Tensor:
    """Log-probs after temperature, then top-k, then top-p: vLLM's order."""
    logits = logits.float() / (sampling.temperature or 1.0)
    if sampling.top_k is not None and sampling.top_k < len(logits):
        logits = logits.masked_fill(logits < logits.topk(sampling.top_k).values[-1], -math.inf)
    if sampling.top_p < 1:
        ranked, order = logits.softmax(0).sort(descending=True, stable=True)
        logits[order[ranked.cumsum(0) - ranked >= sampling.top_p]] = -math.inf
    return logits.log_softmax(0)


class EmbeddedEngine:
    """Every rank has the whole model. A batch runs to its end before the next one starts."""

    tokens_per_step = 1

    def __init__(self, spec: ModelSpec, dtype: torch.dtype, device: torch.device) -> None:
        config = AutoConfig.for_model(**spec.engine_config())
        with device:
            self._model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
        self._weights = {name: p.detach() for name, p in self._model.named_parameters()}
        self._token_bytes = kv_cache.whole(spec.caches(1), 1) * dtype.itemsize
        self._device = device
        renamed = "cache" in inspect.signature(self._model.forward).parameters  # within 5.x
        self._cache_argument = "cache" if renamed else "past_key_values"
        self._waiting: dict[Key, Request] = {}
        self._batch: list[_Running] = []
        self._cache, self._mask = DynamicCache(), torch.empty(0, 0)

    def submit(self, request: Request) -> None:
        self._waiting[request.key] = request

    @torch.no_grad()
    def step(self) -> list[Output]:
        if self.idle():
            return []
        logits = self._decode() if self._batch else self._prefill()
        finishes = [self._draw(*row) for row in zip(self._batch, logits.cpu(), strict=True)]
        done = [r.output(finish) for r, finish in zip(self._batch, finishes, strict=True) if finish]
        self._keep([i for i, finish in enumerate(finishes) if not finish])
        return done

    def abort(self, keys: Collection[Key]) -> list[Output]:
        outputs = [Output(key, [], [], None) for key in keys if self._waiting.pop(key, None)]
        outputs += [r.output(None) for r in self._batch if r.request.key in keys]
        self._keep([i for i, r in enumerate(self._batch) if r.request.key not in keys])
        return outputs

    def flush(self) -> list[Output]:
        return [running.output(None) for running in self._batch]

    def idle(self) -> bool:
        return not self._batch and not self._waiting

    def sleep(self) -> None:
        for weight in self._weights.values():
            weight.untyped_storage().resize_(0)

    def unmapped(self) -> int:
        return 0

    def load_weights(self, buckets: Iterable[dict[str, Tensor]]) -> None:
        missing = dict(self._weights)
        for bucket in buckets:
            for name, tensor in bucket.items():
                weight = missing.pop(name)
                if not weight.untyped_storage().size():
                    weight.untyped_storage().resize_(weight.nbytes)
                weight.copy_(tensor)
        if missing:
            raise RunError(f"The weight sync left out {next(iter(missing))}.")

    def wake(self) -> None:
        """Nothing to do: each batch allocates its own KV cache."""

    def holds(self, name: str, tensor: Tensor) -> bool:
        return self._weights[name].equal(tensor)

    def _prefill(self) -> Tensor:
        longest = 0
        for request in list(self._waiting.values())[:MAX_BATCH]:
            longest = max(longest, len(request.ids) + request.sampling.max_tokens)
            if (
                self._batch
                and (len(self._batch) + 1) * longest * self._token_bytes > EMBEDDED_CACHE
            ):
                break
            self._batch.append(_Running(self._waiting.pop(request.key)))
        width = max(len(r.request.ids) for r in self._batch)
        padded = [
            np.pad(r.request.ids + 1, (width - len(r.request.ids), 0)) - 1 for r in self._batch
        ]
        # A group's prompt is computed once.
        distinct, source = (
            torch.from_numpy(x).to(self._device).long()
            for x in np.unique(padded, axis=0, return_inverse=True)
        )
        self._cache, self._mask = DynamicCache(), distinct >= 0
        logits = self._forward(distinct.clamp(min=0))
        self._select(source.flatten())
        return logits[source.flatten()]

    def _decode(self) -> Tensor:
        self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=True)
        return self._forward(torch.tensor([r.ids[-1:] for r in self._batch], device=self._device))

    def _forward(self, ids: Tensor) -> Tensor:
        positions = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        return self._model(
            input_ids=ids,
            attention_mask=self._mask,
            position_ids=positions,
            use_cache=True,
            logits_to_keep=1,
            **{self._cache_argument: self._cache},
        ).logits[:, -1]

    def _draw(self, running: _Running, logits: Tensor) -> Finish | None:
        request, sampling = running.request, running.request.sampling
        scores = logprobs = distribution(logits, sampling).numpy()
        if sampling.temperature:
            # Gumbel noise by seed and position: neither batch nor rank nor a pause changes it.
            random = np.random.default_rng([request.seed, len(request.ids) + len(running.ids)])
            scores = logprobs - np.log(random.standard_exponential(len(logprobs)))
        token = int(scores.argmax())
        running.ids.append(token)
        running.logprobs.append(float(logprobs[token]))
        if token in sampling.stop_ids:
            return "stop"
        return "length" if len(running.ids) >= sampling.max_tokens else None

    def _keep(self, rows: list[int]) -> None:
        if not rows:
            self._cache = DynamicCache()
        elif len(rows) < len(self._batch):
            self._select(torch.tensor(rows, device=self._device))
        self._batch = [self._batch[i] for i in rows]

    def _select(self, rows: Tensor) -> None:
        self._cache.batch_select_indices(rows)
        self._mask = self._mask[rows]
