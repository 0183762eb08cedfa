"""A reward model's config.json, checked without reading a weight."""

from pathlib import Path
from typing import Any, NamedTuple

from megarl.config.reward_model import RewardModel
from megarl.errors import InputError, did_you_mean
from megarl.models.folder import about, find_config, find_model, read_headers

KEY = "reward.model.path"
BATCH_TOKENS = 8192  # in one pass, padding included. A longer conversation goes alone
_VOCABULARIES = ("*.txt", "*.model")  # of tokenizers that have no tokenizer.json


class Classifier(NamedTuple):
    """A Hugging Face sequence classifier."""

    folder: Path
    label: int  # the output that is the score
    parameters: int
    widest: int  # the most numbers that a token takes at once in a forward pass


def classifier_size(settings: RewardModel) -> Classifier:
    """The classifier, in a folder that may hold only its config.json."""
    with about(KEY):
        return _read(find_config(str(settings.path), settings.revision), settings)


def find_classifier(settings: RewardModel) -> Classifier:
    """The classifier with all its files, which are downloaded if need be."""
    classifier_size(settings)  # refuses before the download
    with about(KEY):
        folder = find_model(str(settings.path), True, settings.revision, _VOCABULARIES)
        if not any(folder.glob("model*.safetensors")):
            raise InputError(
                f"{settings.path} has no weights as safetensors. Convert them with transformers' "
                "save_pretrained."
            )
        read_headers(folder)  # refuses a missing or truncated file
        added = load_tokenizer(folder).num_special_tokens_to_add(pair=True)
        if settings.max_tokens and settings.max_tokens <= added:
            raise InputError(
                f"its tokenizer adds {added} tokens of its own, so reward.model.max_tokens="
                f"{settings.max_tokens} leaves none for the text. Raise that."
            )
        return _read(folder, settings)


def load_tokenizer(folder: Path) -> Any:
    """The classifier's own tokenizer. It cuts a text's start, since the response is at the end."""
    import transformers

    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            folder, truncation_side="left", padding_side="right", trust_remote_code=False
        )
    except Exception as error:  # tokenizers raises the bare Exception
        raise InputError(f"The tokenizer in {folder} can't be read: {error}") from None
    # Without any files, transformers makes a tokenizer of special tokens alone.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"{folder} has no tokenizer. Copy the model's tokenizer files into it.")
    return tokenizer


def _read(folder: Path, settings: RewardModel) -> Classifier:
    import torch
    import transformers

    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        with torch.device("meta"):
            model = transformers.AutoModelForSequenceClassification.from_config(config)
    except Exception as error:  # a config's validation has errors of its own
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"transformers has no sequence classifier for it ({reason})") from None
    if type(model).__name__ not in (config.architectures or ()):
        raise InputError(
            f"its config.json names {config.architectures}, and not {type(model).__name__}. Use a "
            "sequence classifier, or serve a model that writes its verdict as builtin:judge."
        )
    text = config.get_text_config()
    ffn = getattr(text, "intermediate_size", None) or 4 * text.hidden_size
    widest = 3 * ffn + 4 * text.hidden_size
    return Classifier(folder, _label(config, settings.label), model.num_parameters(), widest)


def _label(config: Any, label: int | str | None) -> int:
    names = [config.id2label[number] for number in range(config.num_labels)]
    if label is None and len(names) == 1:
        return 0
    if label in names:
        return names.index(label)
    if isinstance(label, int) and -len(names) <= label < len(names):
        return label % len(names)
    hint = did_you_mean(label, names) if isinstance(label, str) else ""
    raise InputError(
        f"its labels are {', '.join(names)}.{hint} Set reward.model.label to the one whose logit "
        "is the score."
    )
