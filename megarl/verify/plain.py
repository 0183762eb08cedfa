"""The plain model: transformers' own, from the user's files, with full logits, on one rank.

It shares no code with the trainer beyond the definition of a token's loss.
"""

import re
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor

from megarl.config.algorithm import Algorithm
from megarl.config.teacher import Teacher
from megarl.data.sample import ROUTES, Floats, Sample
from megarl.engines.expert_names import in_transformers, transformers_name
from megarl.engines.fp8 import rounded
from megarl.engines.transformers_images import auto_class, with_images
from megarl.models.folder import weight_files
from megarl.models.plain_delta_rule import use_plain_delta_rule
from megarl.models.spec import ModelSpec, read_spec
from megarl.models.table import buffer_names, tensor_shapes
from megarl.models.tile_positions import keep_tile_positions_exact
from megarl.verify.replay import Replay

_PROJECTION = re.compile(r"model\.layers\..*_proj(\.weight)?")  # experts' stacks too
_SLIDING = "sliding_attention"
_TEXT_MODEL = re.compile(r"^model\.(language|text)_model\.")  # beside a tower


@torch.no_grad()
def perturb(weight: Tensor) -> Tensor:
    """Changes every element, by enough to survive bf16, and alike on a shard and on the whole."""
    return torch.where(weight == 0, 2.0**-10, weight * (1 + 2.0**-5))


@dataclass(frozen=True)
class Expected:
    """An update's results, with the checkpoint as reference and its perturbed copy as actor."""

    reference: list[Floats]  # log-probs, for each sample
    logprobs: list[Floats]  # the actor's
    loss: float
    gradients: dict[str, Tensor]  # on the host, under the files' names
    # With experts, both models follow the samples' routes. These two are empty without.
    preferred: list[np.ndarray]  # the routes that the reference would have chosen meanwhile
    unrouted: list[Floats]  # the actor's log-probs where it chooses its own
    teacher_kl: float = 0.0  # the mean for a token


class _Logprobs(NamedTuple):
    """A model's log-probs at each position of a response."""

    tokens: Tensor  # of the response's own tokens
    vocabulary: Tensor  # of every token
    preferred: np.ndarray | None = None  # the routes that it would have chosen


class PlainModel:
    """Computes what the trainer should give, one sample at a time."""

    def __init__(
        self,
        folder: Path,
        spec: ModelSpec,
        stored_dtype: torch.dtype,
        temperature: float,
        device: torch.device,
        trains_tower: bool = False,
    ) -> None:
        """It has the layers and the window of `spec`, and weights rounded to `stored_dtype`."""
        transformers.logging.set_verbosity_error()  # it would list the layers left out
        transformers.logging.disable_progress_bar()
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        text = config.get_text_config()
        _shrink(text, spec.layers, spec.window)
        if spec.rope.kind == "longrope":  # the checks' short sequences take the run's factors
            text.rope_parameters["short_factor"] = spec.rope.scaling["short_factor"]
        # Its grouped products don't take float32 on every GPU.
        options: dict[str, Any] = {"experts_implementation": "eager"} if spec.router else {}
        options |= {"dtype": stored_dtype, "trust_remote_code": False}
        if getattr(config, "quantization_config", None):
            self._model = _widened_model(folder, config, spec, options)
        else:
            self._model = auto_class(spec).from_pretrained(folder, config=config, **options)
        self._model.to(device)
        keep_tile_positions_exact(self._model)
        use_plain_delta_rule()
        _resize_vocabulary(self._model, spec.vocab)
        # Or the padding token's row would get no gradient, though here it is an ordinary token.
        self._model.get_input_embeddings().padding_idx = None
        self._parameters = {
            _TEXT_MODEL.sub("model.", name): parameter
            for name, parameter in self._model.named_parameters()
        }
        self._router = spec.router
        self._buffers = buffer_names(spec)
        self._trained = [name for name in tensor_shapes(spec) if name not in self._buffers]
        if spec.tower and not trains_tower:
            self._trained = [name for name in self._trained if name not in spec.tower.tensors]
        self._temperature = temperature
        self._device = device
        self._checkpoint = {
            name: parameter.detach().to("cpu", stored_dtype, copy=True)
            for name, parameter in self._parameters.items()
        }

    def weight(self, name: str) -> Tensor:
        """One of the actor's weights, on the host."""
        if name in self._buffers:
            return self._model.get_buffer(transformers_name(name)).cpu()
        return perturb(in_transformers(name, self._checkpoint))

    def expect(
        self,
        samples: Sequence[Sample],
        advantages: Sequence[float],
        algorithm: Algorithm,
        dtype: torch.dtype,
        teachers: "PlainTeachers | None" = None,
        fp8: bool = False,
    ) -> Expected:
        """The results of one on-policy update, computed in `dtype`. `fp8` rounds the matrices."""
        for model in teachers.by_path.values() if teachers else ():
            model._set_weights(dtype, perturbed=False)
        self._set_weights(dtype, perturbed=False, fp8=fp8)
        references = [self._reference_logprobs(sample, algorithm) for sample in samples]

        self._set_weights(dtype, perturbed=True, fp8=fp8)
        total_tokens = sum(len(sample.response_ids) for sample in samples)
        total_loss = 0.0
        teacher_kl = 0.0
        logprobs = []
        for sample, advantage, reference in zip(samples, advantages, references, strict=True):
            actor = self._logprobs(sample)
            losses = _token_losses(actor, reference, advantage, algorithm)
            if teachers:
                kl = teachers.kl(sample, actor)
                losses = losses + _teacher_losses(kl, actor, teachers.settings)
                teacher_kl += kl.sum().item() / total_tokens
            loss = _share_of_loss(losses, algorithm, len(samples), total_tokens)
            loss.backward()
            total_loss += loss.item()
            logprobs.append(_array(actor.tokens))

        computed = {
            # A tower has none without images.
            name: (torch.zeros_like(weight) if weight.grad is None else weight.grad).cpu()
            for name, weight in self._parameters.items()
        }
        gradients = self._trained_gradients(computed)
        self._model.zero_grad()
        reference_logprobs = [_array(reference.tokens) for reference in references]
        preferred = [each.preferred for each in references if each.preferred is not None]
        unrouted = [self._unrouted_logprobs(sample) for sample in samples] if self._router else []
        return Expected(
            reference_logprobs, logprobs, total_loss, gradients, preferred, unrouted, teacher_kl
        )

    def _set_weights(self, dtype: torch.dtype, perturbed: bool, fp8: bool = False) -> None:
        # Not Module.to, which would round RoPE's frequencies too.
        for name, parameter in self._parameters.items():
            parameter.data = self._stored_weight(name, perturbed).to(self._device, dtype)
            if fp8 and _PROJECTION.fullmatch(name):
                parameter.data = rounded(parameter.data)

    def _stored_weight(self, name: str, perturbed: bool) -> Tensor:
        return perturb(self._checkpoint[name]) if perturbed else self._checkpoint[name]

    def _trained_gradients(self, computed: dict[str, Tensor]) -> dict[str, Tensor]:
        """From the gradients of transformers' parameters."""
        return {name: in_transformers(name, computed) for name in self._trained}

    @torch.no_grad()
    def _reference_logprobs(self, sample: Sample, algorithm: Algorithm) -> _Logprobs:
        """Log-probs to keep. Whole distributions are large, so they stay only for the exact KL."""
        tokens, vocabulary, preferred = self._logprobs(sample)
        if algorithm.kl.estimator == "exact":
            return _Logprobs(tokens, vocabulary.float().cpu(), preferred)
        return _Logprobs(tokens, torch.empty(0), preferred)

    @torch.no_grad()
    def _unrouted_logprobs(self, sample: Sample) -> Floats:
        return _array(self._logprobs(replace(sample, inputs={})).tokens)

    def _logprobs(self, sample: Sample) -> _Logprobs:
        sequence = np.concatenate([sample.prompt_ids, sample.response_ids])
        ids = torch.from_numpy(sequence).long().to(self._device)
        length = len(sample.response_ids)
        replay = Replay(self._router.experts, sample.inputs.get(ROUTES)) if self._router else None
        inputs = with_images(self._model, ids[None, :-1], [sample.images])
        with replay or nullcontext(), inputs as arguments:
            logits = self._model(**arguments, logits_to_keep=length, use_cache=False).logits[0]
        vocabulary = (logits.double() / self._temperature).log_softmax(-1)
        tokens = vocabulary.gather(1, ids[-length:, None])[:, 0]
        return _Logprobs(tokens, vocabulary, replay.preferred if replay else None)


class PlainTeachers(NamedTuple):
    """The recipe's teachers, each with the actor's vocabulary."""

    settings: Teacher
    by_path: Mapping[str, PlainModel]

    def kl(self, sample: Sample, actor: _Logprobs) -> Tensor:
        """The value of `teacher.loss` at each token of a response."""
        path = self.settings.by_source.get(sample.data_source) or str(self.settings.path)
        with torch.no_grad():
            teacher = self.by_path[path]._logprobs(replace(sample, inputs={}))
        loss = self.settings.loss
        if loss == "forward_kl":
            return _kl(teacher, actor, "exact")
        if loss == "abs":
            return _kl(actor, teacher, "k1").abs()
        return _kl(actor, teacher, "exact" if loss == "reverse_kl" else loss)


def _teacher_losses(kl: Tensor, actor: _Logprobs, settings: Teacher) -> Tensor:
    if settings.max_loss:
        kl = kl.clamp(-settings.max_loss, settings.max_loss)
    if settings.placement == "advantage":
        kl = kl.detach() * (actor.tokens - actor.tokens.detach()).exp()
    return settings.coef * kl


@torch.no_grad()
def _resize_vocabulary(model: Any, vocab: int) -> None:
    """Cuts a teacher's padding to the actor's, or fills it up with mean rows."""
    known = len(model.get_input_embeddings().weight)
    if known == vocab:
        return
    model.resize_token_embeddings(vocab, mean_resizing=False)
    for table in (model.get_input_embeddings().weight, model.get_output_embeddings().weight):
        table[known:] = table[:known].mean(0, dtype=torch.float32)


@torch.no_grad()
def _widened_model(
    folder: Path, config: Any, spec: ModelSpec, options: dict[str, Any]
) -> transformers.PreTrainedModel:
    """A quantised model, through megarl's reader. transformers' refuses DeepSeek's edge blocks."""
    del config.quantization_config
    model = auto_class(spec).from_config(config, **options).eval()
    tensors = {_TEXT_MODEL.sub("model.", name): t for name, t in model.state_dict().items()}
    files = weight_files(folder, read_spec(folder, max_tokens=1))
    for name in tensor_shapes(spec):
        in_transformers(name, tensors).copy_(files[name].open()[:])
    return model


def _token_losses(
    actor: _Logprobs, reference: _Logprobs, advantage: float, algorithm: Algorithm
) -> Tensor:
    """The loss of each token of a response. On-policy, the ratio is 1 and nothing is clipped."""
    entropy = -(actor.vocabulary.exp() * actor.vocabulary).sum(-1)
    kl = _kl(actor, reference, algorithm.kl.estimator)
    ratio = (actor.tokens - actor.tokens.detach()).exp()
    return -advantage * ratio - algorithm.entropy_coef * entropy + algorithm.kl.coef * kl


def _kl(actor: _Logprobs, reference: _Logprobs, estimator: str) -> Tensor:
    if estimator == "exact":
        log_ratios = actor.vocabulary - reference.vocabulary.to(actor.vocabulary)
        return (actor.vocabulary.exp() * log_ratios).sum(-1)
    d = actor.tokens - reference.tokens
    estimates = {"k1": d, "k2": d * d / 2, "k3": (torch.expm1(-d) + d).clamp(max=10)}
    return estimates[estimator]


def _share_of_loss(losses: Tensor, algorithm: Algorithm, samples: int, tokens: int) -> Tensor:
    """One response's share of the loss of an update with so many samples and tokens."""
    shares = {
        "token_mean": losses.sum() / tokens,
        "seq_mean_token_mean": losses.mean() / samples,
        "seq_mean_token_sum": losses.sum() / samples,
        "seq_mean_token_sum_norm": losses.sum() / samples / (algorithm.loss_norm_tokens or 1),
    }
    return shares[algorithm.loss_aggregation]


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


def _array(tensor: Tensor) -> Floats:
    return tensor.detach().float().cpu().numpy()
