"""Prompts to ids and responses to text. Sampled ids are never tokenised again."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from megarl.config.data import Data
from megarl.data.image import Image
from megarl.data.image_processor import ImageProcessor, Placed, image_processor
from megarl.data.rendering import Chat, Rendered, Renderer
from megarl.data.row import Messages
from megarl.data.template import ChatTemplate
from megarl.errors import InputError
from megarl.models.spec import read_json, read_spec
from megarl.models.towers import Tower

_FILES = ("*token*", "chat_template*", "*processor_config.json")


class Tokenizer:
    """A model's tokenizer, with its chat template and the ids that end generation."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._inner = _load(folder)
        self.size = len(self._inner)
        self.stop_ids = _stop_ids(folder, self._inner.eos_token_id)
        self._tower = _tower(folder)
        self._image_processors: dict[str, ImageProcessor] = {}  # by `data.image_kwargs`
        if self._tower and (folder / "chat_template.json").is_file():  # the processor's own
            self._inner.chat_template = read_json(folder / "chat_template.json")["chat_template"]
        self.template = ChatTemplate(self._inner) if self._inner.chat_template else None
        self.renderer = Renderer(
            self.template, self._inner.bos_token or "", self._tower is not None
        )

    @property
    def folder(self) -> Path:
        return self._folder

    @cached_property
    def fingerprint(self) -> str:
        """A digest of whatever could change a prompt's ids, the date in a template included."""
        paths = sorted(p for pattern in _FILES for p in self._folder.glob(pattern) if p.is_file())
        content = b"".join(path.read_bytes() for path in paths)
        return hashlib.sha256(content + self.render("").text.encode()).hexdigest()

    @cached_property
    def tokens(self) -> list[str | None]:
        """The token of each id."""
        return list(self._inner.convert_ids_to_tokens(list(range(self.size))))

    @cached_property
    def eos(self) -> str:
        """The text of the token that ends a document."""
        return self._inner.eos_token or self.decode_prompt(self.stop_ids[:1])

    @cached_property
    def special_tokens(self) -> tuple[str, ...]:
        """The texts of the tokens that mark a text's parts, and of those that end generation."""
        added = self._inner.added_tokens_decoder.values()
        stops = [self.decode_prompt([stop]) for stop in self.stop_ids]
        return (*filter(None, stops), *(token.content for token in added if token.special))

    @cached_property
    def markers(self) -> tuple[str, ...]:
        """The texts of the added tokens that give a chat its structure, special or not."""
        source = self.template.source if self.template else ""
        return tuple(
            token.content
            for token in self._inner.added_tokens_decoder.values()
            if len(token.content.strip()) > 1
            and (token.special or token.content.startswith("<|") or token.content in source)
        )

    def render(self, prompt: str | Messages, wrap: bool = True) -> Rendered:
        """A prompt's text. Without `wrap`, a string never gets the chat template."""
        return self.renderer.render(Chat(prompt, wrap=wrap))

    def encode(self, prompt: str | Messages, wrap: bool = True) -> list[int]:
        return self.encode_rendered([self.render(prompt, wrap)])[0]

    def encode_rendered(self, prompts: list[Rendered]) -> list[list[int]]:
        """Encodes many prompts at once, which a fast tokenizer spreads over the cores."""
        encoded = {}
        for special in {prompt.add_special for prompt in prompts}:
            texts = [prompt.text for prompt in prompts if prompt.add_special == special]
            batch = self._inner(texts, add_special_tokens=special, return_attention_mask=False)
            encoded[special] = iter(batch["input_ids"])
        return [next(encoded[prompt.add_special]) for prompt in prompts]

    def place_images(
        self, ids: list[int], images: Sequence[Image], settings: Data
    ) -> tuple[list[int], tuple[Placed, ...]]:
        """The ids with all the tokens of each image, for which they have only one so far."""
        if not images:
            return ids, ()
        for image in images:
            image.check_sizing(settings.image_kwargs)

        def encode(text: str) -> list[int]:
            return self.encode_rendered([Rendered(text, False)])[0]

        return self.image_processor(settings).place(ids, images, encode)

    def image_processor(self, settings: Data) -> ImageProcessor:
        if self._tower is None:
            raise InputError("this model can't see images. Use one that can, such as Qwen3-VL.")
        key = json.dumps(settings.image_kwargs)
        if key not in self._image_processors:
            processor = image_processor(self._folder, self._tower, settings.image_kwargs)
            self._image_processors[key] = processor
        return self._image_processors[key]

    def decode(self, ids: Iterable[int]) -> str:
        """The text without special tokens, or ids that only the model has."""
        return self._inner.decode(self._known(ids), skip_special_tokens=True)

    def decode_response(self, ids: Iterable[int]) -> str:
        """What a reward sees: think tags and the like stay, and the end of the turn goes."""
        framing = self._framing_ids
        kept = [i for i in self._known(ids) if i not in framing]
        return self._inner.decode(kept, skip_special_tokens=False)

    def decode_prompt(self, ids: Iterable[int]) -> str:
        """The text with all its markers, for people to read."""
        return self._inner.decode(self._known(ids), skip_special_tokens=False)

    def _known(self, ids: Iterable[int]) -> list[int]:
        size = self.size
        return [i for i in map(int, ids) if i < size]

    @cached_property
    def _framing_ids(self) -> frozenset[int]:
        """The tokens that stand for no text: ends of turns, BOS, padding and the unknown token."""
        inner = self._inner
        special = {i for i, token in inner.added_tokens_decoder.items() if token.special}
        named = {inner.bos_token_id, inner.eos_token_id, inner.pad_token_id, inner.unk_token_id}
        return frozenset(special.intersection(self.stop_ids) | (named - {None}))


def _tower(folder: Path) -> Tower | None:
    path = folder / "config.json"
    has_tower = path.is_file() and "vision_config" in read_json(path)
    return read_spec(folder, max_tokens=1).tower if has_tower else None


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
    """Every id that the tokenizer or the model's settings name as the end of a text."""
    ids = {tokenizer_eos}
    for path in (folder / "generation_config.json", folder / "config.json"):
        settings = read_json(path) if path.is_file() else {}
        eos = (settings.get("text_config") or {}).get("eos_token_id")
        eos = settings.get("eos_token_id", eos)
        ids.update(eos if isinstance(eos, list) else [eos])
    stops = tuple(sorted(i for i in ids if isinstance(i, int) and i >= 0))
    if not stops:
        raise InputError(f"{folder} names no EOS. Set eos_token_id in generation_config.json.")
    return stops
