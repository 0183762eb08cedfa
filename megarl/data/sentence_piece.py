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
        special_ids = {
            "bos_token": model.bos_id(),
            "eos_token": model.eos_id(),
            "unk_token": model.unk_id(),
        }
        for name, token_id in special_ids.items():
            if token_id >= 0 and name not in settings:
                options[name] = model.id_to_piece(token_id)
        tokenizer = cls.from_pretrained(folder, **options)
        tokenizer.pieces = model
        tokenizer.wants_bos = settings.get("add_bos_token", True)
        return tokenizer

    def build_inputs_with_special_tokens(self, ids: list[int], pair: None = None) -> list[int]:
        return [self.bos_token_id, *ids] if self.wants_bos and self.bos_token else ids

    def tokenize(self, text: str, **options: Any) -> list[str]:
        # Without `legacy`, only the start of the text gets the word prefix.
        if not self.legacy and not text.startswith(tuple(self.added_tokens_encoder)):
            text = " " + text
        return super().tokenize(text, **options)

    def convert_tokens_to_string(self, tokens: list[str]) -> str:
        text = ""
        for are_added, run in groupby(tokens, self.added_tokens_encoder.__contains__):
            pieces = list(run)
            text += "".join(pieces) if are_added else self.pieces.decode(pieces)
        return text
