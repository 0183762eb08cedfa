"""Prompts to ids and responses to text. Sampled ids are never tokenised again."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from megarl.data.files import Messages
from megarl.errors import InputError
from megarl.models.spec import read_json


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        self._inner = _load(folder)
        self._size = len(self._inner)
        self.stop_ids = _stop_ids(folder, self._inner.eos_token_id)
        self._marker, self._template_has_bos = None, False
        if self._inner.chat_template:
            before = self._render([{"role": "user", "content": "\0"}]).partition("\0")[0]
            # What opens a turn: <|im_start|>, <|end_header_id|>, [INST] and the like.
            self._marker = (re.findall(r"<[^<>\s]+>|\[[A-Z_]+\]", before) or [before.strip()])[-1]
            self._template_has_bos = before.startswith(self._inner.bos_token or "\0")

    def encode(self, prompt: str | Messages) -> list[int]:
        bos = self._inner.bos_token or ""
        if not self._inner.chat_template:
            if not isinstance(prompt, str):
                prompt = "\n".join(message["content"] for message in prompt)
            has_bos = bool(bos) and prompt.startswith(bos)
            return self._inner.encode(prompt, add_special_tokens=not has_bos)
        if not isinstance(prompt, str):
            text = self._render(prompt)
        elif self._marker and self._marker in prompt:
            text = bos + prompt.removeprefix(bos) if self._template_has_bos else prompt
        else:
            text = self._render([{"role": "user", "content": prompt}])
        return self._inner.encode(text, add_special_tokens=False)

    def decode(self, ids: Iterable[int]) -> str:
        """Leaves out special tokens, and ids that the model has but the tokenizer lacks."""
        known = [int(i) for i in ids if i < self._size]
        return self._inner.decode(known, skip_special_tokens=True)

    def _render(self, messages: Messages) -> str:
        from jinja2 import TemplateError

        try:
            return self._inner.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True
            )
        except TemplateError as error:
            raise InputError(f"the model's chat template refuses it: {error}") from None


def _load(folder: Path) -> Any:
    if not any((folder / name).is_file() for name in ("tokenizer.json", "tokenizer.model")):
        raise InputError(f"{folder} needs a tokenizer.json or a SentencePiece tokenizer.model.")
    import transformers

    options = {"clean_up_tokenization_spaces": False, "model_max_length": 2**62}
    try:
        if (folder / "tokenizer.json").is_file():
            # AutoTokenizer would rebuild the pipeline from a class name, which is often wrong.
            return transformers.PreTrainedTokenizerFast.from_pretrained(folder, **options)
        from megarl.data.sentence_piece import SentencePieceTokenizer

        return SentencePieceTokenizer.from_folder(folder, **options)
    except InputError:
        raise
    except Exception as error:  # tokenizers raises the bare Exception
        raise InputError(f"The tokenizer in {folder} can't be read: {error}") from None


def _stop_ids(folder: Path, tokenizer_eos: int | None) -> tuple[int, ...]:
    ids = {tokenizer_eos}
    for path in (folder / "generation_config.json", folder / "config.json"):
        eos = read_json(path).get("eos_token_id") if path.is_file() else None
        ids.update(eos if isinstance(eos, list) else [eos])
    stops = tuple(sorted(i for i in ids if isinstance(i, int) and i >= 0))
    if not stops:
        raise InputError(f"{folder} names no EOS. Set eos_token_id in generation_config.json.")
    return stops
