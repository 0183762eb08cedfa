"""A tokenizer for folders that have only a SentencePiece tokenizer.model."""

from itertools import groupby
from pathlib import Path
from typing import Any

from sentencepiece import SentencePieceProcessor
from transformers.tokenization_utils_sentencepiece import SentencePieceBackend

from megarl.models.spec import read_json


class SentencePieceTokenizer(SentencePieceBackend):
    """transformers' backend, with Llama's BOS, word prefix and byte pieces, which it lacks."""

    @classmethod
    def from_folder(cls, folder: Path, **options: Any) -> "SentencePieceTokenizer":
        model = SentencePieceProcessor(str(folder / "tokenizer.model"))
        path = folder / "tokenizer_config.json"
        settings = read_json(path) if path.is_file() else {}
        for kind, i in {
            "bos": model.bos_id(),
            "eos": model.eos_id(),
            "unk": model.unk_id(),
        }.items():
            if i >= 0 and f"{kind}_token" not in settings:
                options[f"{kind}_token"] = model.id_to_piece(i)
        self = cls.from_pretrained(folder, **options)
        self.pieces, self.wants_bos = model, settings.get("add_bos_token", True)
        return self

    def build_inputs_with_special_tokens(self, ids: list[int], pair: None = None) -> list[int]:
        return [self.bos_token_id, *ids] if self.wants_bos and self.bos_token else ids

    def tokenize(self, text: str, **options: Any) -> list[str]:
        # Without `legacy`, only the start of the text gets the word prefix.
        if not self.legacy and not text.startswith(tuple(self.added_tokens_encoder)):
            text = " " + text
        return super().tokenize(text, **options)

    def convert_tokens_to_string(self, tokens: list[str]) -> str:
        runs = groupby(tokens, self.added_tokens_encoder.__contains__)
        return "".join("".join(r) if added else self.pieces.decode(list(r)) for added, r in runs)
