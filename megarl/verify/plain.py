"""The oracle: transformers' own model from the user's files, with full logits, on one rank.

It shares no code with the trainer beyond the definition of a token's loss.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from megarl.config.algorithm import Algorithm
from megarl.data.sample import Floats, Sample

_SLIDING = "sliding_attention"


@torch.no_grad()
def perturb(weight: Tensor) -> Tensor:
    """Changes every element, by enough to survive bf16, and alike on a shard and on the whole."""
    return torch.where(weight == 0, 2.0**-10, weight * (1 + 2.0**-5))


@dataclass(frozen=True)
class Expected:
    """For the checkpoint as the reference, and the perturbed checkpoint as the actor."""

    reference: list[Floats]
    logprobs: list[Floats]
    loss: float
    gradients: dict[str, Tensor]  # on the host


class PlainModel:
    def __init__(
        self,
        folder: Path,
        layers: int,
        window: int | None,
        stored: torch.dtype,
        temperature: float,
        device: torch.device,
    ) -> None:
        """The weights are rounded to `stored`, as the trainer's are."""
        transformers.logging.set_verbosity_error()  # it would list the layers left out
        transformers.logging.disable_progress_bar()
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        _shrink(config, layers, window)
        self._model = transformers.AutoModelForCausalLM.from_pretrained(
            folder, config=config, dtype=stored, trust_remote_code=False
        ).to(device)
        # Or the padding token's row would get no gradient, though here it is an ordinary token.
        self._model.get_input_embeddings().padding_idx = None
        self._temperature, self._device = temperature, device
        self._start = {
            name: p.detach().to("cpu", copy=True) for name, p in self._parameters().items()
        }

    def weight(self, name: str) -> Tensor:
        """The actor's, on the host."""
        return perturb(self._start[name])

    def expect(
        self,
        samples: Sequence[Sample],
        advantages: Sequence[float],
        algorithm: Algorithm,
        dtype: torch.dtype,
    ) -> Expected:
        """One on-policy update, computed in `dtype`."""
        self._set(dtype, perturbed=False)
        with torch.no_grad():
            # Whole distributions are large, and only the exact KL needs the reference's.
            exact, scores = algorithm.kl.estimator == "exact", map(self._scores, samples)
            frozen = [(picked, whole.float().cpu() if exact else None) for picked, whole in scores]
        reference = [picked for picked, _ in frozen]
        self._set(dtype, perturbed=True)
        tokens, logprobs, total = sum(map(len, reference)), [], 0.0
        norm = algorithm.loss_norm_tokens or 1
        for sample, advantage, (then, old) in zip(samples, advantages, frozen, strict=True):
            now, new = self._scores(sample)
            d, entropy = now - then, -(new.exp() * new).sum(-1)
            kl = {"k1": d, "k2": d * d / 2, "k3": (torch.expm1(-d) + d).clamp(max=10)}
            if old is not None:
                kl["exact"] = (new.exp() * (new - old.to(new))).sum(-1)
            losses = -advantage * (now - now.detach()).exp() - algorithm.entropy_coef * entropy
            losses = losses + algorithm.kl.coef * kl[algorithm.kl.estimator]
            loss = {
                "token_mean": losses.sum() / tokens,
                "seq_mean_token_mean": losses.mean() / len(samples),
                "seq_mean_token_sum": losses.sum() / len(samples),
                "seq_mean_token_sum_norm": losses.sum() / len(samples) / norm,
            }[algorithm.loss_aggregation]
            loss.backward()
            total += loss.item()
            logprobs.append(now.detach())
        gradients = {name: p.grad.cpu() for name, p in self._parameters().items()}  # type: ignore[union-attr]
        self._model.zero_grad()
        return Expected(_arrays(reference), _arrays(logprobs), total, gradients)

    def _parameters(self) -> dict[str, Tensor]:
        return dict(self._model.named_parameters())

    def _set(self, dtype: torch.dtype, perturbed: bool) -> None:
        """Parameters only: Module.to would round RoPE's frequencies too."""
        for name, p in self._parameters().items():
            p.data = (self.weight(name) if perturbed else self._start[name]).to(self._device, dtype)

    def _scores(self, sample: Sample) -> tuple[Tensor, Tensor]:
        """The log-probs of the response's tokens, and of the whole vocabulary at each."""
        ids = np.concatenate([sample.prompt_ids, sample.response_ids])
        tokens, count = torch.from_numpy(ids).long().to(self._device), len(sample.response_ids)
        logits = self._model(tokens[None, :-1], logits_to_keep=count, use_cache=False).logits[0]
        everything = (logits.double() / self._temperature).log_softmax(-1)
        return everything.gather(1, tokens[-count:, None])[:, 0], everything


def _shrink(config: Any, layers: int, window: int | None) -> None:
    """Cuts transformers' config to the layers and the window that are checked."""
    config.num_hidden_layers = layers
    if window and getattr(config, "sliding_window", None):
        config.sliding_window = min(config.sliding_window, window)
    kinds = getattr(config, "layer_types", None)
    if kinds:
        kept = kinds[:layers]
        if window and _SLIDING in kinds and _SLIDING not in kept:
            kept[-1] = _SLIDING
        config.layer_types = kept


def _arrays(tensors: Sequence[Tensor]) -> list[Floats]:
    return [tensor.float().cpu().numpy() for tensor in tensors]
