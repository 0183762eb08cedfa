"""`builtin:reward_model`: a frozen sequence classifier, on the device of a rank that scores."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jinja2
import torch
import transformers

from megarl.data.row import Messages
from megarl.errors import InputError
from megarl.models.classifier import BATCH_TOKENS, KEY, Classifier, load_tokenizer
from megarl.rewards.response import Response
from megarl.rewards.score import Score, read_result
from megarl.training.offload import Lane, Weights

Encoding = dict[str, list[int]]  # the model's inputs for one conversation


class RewardModel:
    """Scores conversations with transformers' own model, which one rank holds whole."""

    def __init__(
        self,
        classifier: Classifier,
        max_tokens: int | None,
        dtype: torch.dtype,
        device: torch.device,
        offloaded: bool = False,
        tick: Callable[[], None] = lambda: None,
    ) -> None:
        """`tick` is called after each pass, as a sign of life."""
        self._label = classifier.label
        self._device = device
        self._tick = tick
        self._tokenizer = load_tokenizer(classifier.folder)
        self._model = _load(classifier, dtype, device)
        config = self._model.config.get_text_config()
        self._pad_id = None if config.pad_token_id == -1 else config.pad_token_id  # -1: older files
        limits = (max_tokens, _positions(self._model), self._tokenizer.model_max_length)
        self._max_tokens = min(limit for limit in limits if limit)
        # In a split run it scores from a thread, while the trainer has the main stream.
        self._lane = Lane(device)
        self._weights = Weights(self._model.parameters(), offloaded, device)
        self.park()

    def park(self) -> None:
        """Frees its memory on the device until the next call, if it is offloaded."""
        self._weights.park()

    def __call__(self, responses: Sequence[Response]) -> list[Score]:
        scores: dict[int, Score] = {}
        encodings: dict[int, Encoding] = {}
        is_cut: dict[int, bool] = {}
        for place, response in enumerate(responses):
            try:
                whole = self._encode(response, limit=None)
            except (jinja2.TemplateError, TypeError) as error:
                reason = f"The reward model's chat template refuses the conversation: {error}"
                scores[place] = Score.failure("error", response.row, reason)
                continue
            is_cut[place] = len(whole["input_ids"]) > self._max_tokens
            encodings[place] = self._encode(response, self._max_tokens) if is_cut[place] else whole

        self._weights.fetch()
        for batch in self._batches(encodings):
            logits = self._logits([encodings[place] for place in batch])
            for place, logit in zip(batch, logits, strict=True):
                result = {"score": logit, "truncated": is_cut[place]}
                scores[place] = read_result(result, responses[place].row)
            self._tick()
        return [scores[place] for place in range(len(responses))]

    def _encode(self, response: Response, limit: int | None) -> Encoding:
        """By the model's chat template, or without one as a pair of texts."""
        tokenizer = self._tokenizer
        options = {"truncation": limit is not None, "max_length": limit, "verbose": False}
        if tokenizer.chat_template:
            text = tokenizer.apply_chat_template(response.conversation, tokenize=False)
            return dict(tokenizer(text, add_special_tokens=False, **options))
        # As batches of one, or an empty response would count as no second text.
        pair = tokenizer([_text(response.prompt)], [_text(response.completion)], **options)
        return {name: rows[0] for name, rows in pair.items()}

    def _batches(self, encodings: dict[int, Encoding]) -> Iterator[list[int]]:
        """Conversations of like lengths. A model that knows no padding takes one at a time."""
        lengths = {place: len(each["input_ids"]) for place, each in encodings.items()}
        waiting = sorted(lengths, key=lengths.__getitem__, reverse=True)
        while waiting:
            fitting = BATCH_TOKENS // max(lengths[waiting[0]], 1)
            size = 1 if self._pad_id is None else max(fitting, 1)
            yield waiting[:size]
            waiting = waiting[size:]

    @torch.no_grad()
    def _logits(self, batch: Sequence[Encoding]) -> list[float]:
        """The first of the batch is its longest."""
        width = len(batch[0]["input_ids"])
        with self._lane.apart():
            inputs = {}
            for name in batch[0]:
                fill = self._pad_id if name == "input_ids" else 0
                rows = [each[name] + [fill] * (width - len(each[name])) for each in batch]
                inputs[name] = torch.tensor(rows, device=self._device)
            logits: list[float] = self._model(**inputs).logits[:, self._label].tolist()
        return logits


def _load(classifier: Classifier, dtype: torch.dtype, device: torch.device) -> Any:
    transformers.logging.disable_progress_bar()
    model, report = transformers.AutoModelForSequenceClassification.from_pretrained(
        classifier.folder,
        dtype=dtype,
        trust_remote_code=False,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
    )
    if report["mismatched_keys"]:
        name, stored, implied = min(report["mismatched_keys"])
        raise InputError(
            f"{KEY}: {name} has shape {tuple(stored)}, and config.json implies {tuple(implied)}. "
            "Use the config.json that came with these weights."
        )
    if report["missing_keys"]:  # transformers would fill them at random
        raise InputError(
            f"{KEY}: its files lack {', '.join(sorted(report['missing_keys'])[:3])}. "
            "Use a model that was trained as a sequence classifier."
        )
    model.config.get_text_config().use_cache = False
    for parameter in model.parameters():  # a storage that maps a file can't be parked
        parameter.data = parameter.data.to(device, copy=True)
    model.to(device)
    if device.type == "cuda":  # its passes are on another stream
        torch.cuda.current_stream(device).synchronize()
    return model.eval()


def _positions(model: Any) -> int | None:
    """The most tokens that the model has positions for. RoBERTa's start after its padding id."""
    for name, module in model.named_modules():
        padding = getattr(module, "padding_idx", None)
        if name.endswith("position_embeddings") and padding is not None:
            return int(module.num_embeddings - padding - 1)
    return getattr(model.config.get_text_config(), "max_position_embeddings", None)


def _text(messages: Messages) -> str:
    return "\n\n".join(str(each.get("content") or "") for each in messages)
