"""From the files that a setting names to prompts that are checked and ready to draw."""

import pickle
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from megarl import __version__
from megarl.builtin import tasks
from megarl.config import objects
from megarl.config.data import Data
from megarl.config.reward import Reward
from megarl.config.schema import Config
from megarl.data.fields import Keys
from megarl.data.image_checks import absent_images, check_images, rows_with_images
from megarl.data.omissions import Remark, find_omissions
from megarl.data.prompts import Indices, Prompt, Prompts, find_overlong, token_counts
from megarl.data.rendering import Chat
from megarl.data.row import Row
from megarl.data.store import Kind, Rows, keep_rows, made_once, passed_rows, read_rows
from megarl.data.tokenizer import Tokenizer
from megarl.errors import InputError
from megarl.rewards.builtin import rules_for
from megarl.rewards.scorer import Scorer


def load_prompts(
    config: Config, split: str, tokenizer: Tokenizer, vocab: int, scorer: Scorer
) -> tuple[Sequence[Prompt], list[str]]:
    """Those of `data.train` or `data.val`, and what the user should hear about them."""
    data = config.data
    files = open_files(getattr(data, split), data)
    image_keys = [check_images(rows, data.max_image_pixels) for rows in files]
    scorer.check([rows[kind.first] for rows in files for kind in rows.kinds])
    overlong = np.empty(0, np.int64)  # counted over all the files
    total = 0
    omissions = []
    for rows, image_key in zip(files, image_keys, strict=True):
        long_rows, found = _examine(rows, image_key, config, tokenizer, vocab, scorer)
        if data.overlong != "drop":
            _refuse_overlong_images(rows, long_rows, tokenizer, data)
        overlong = np.append(overlong, total + long_rows)
        omissions += [remark.note(rows) for remark in found]
        total += len(rows)
    dropped = overlong if data.overlong == "drop" else overlong[:0]
    prompts = Prompts(files, dropped, tokenizer, data)

    notes = []
    if len(overlong):
        fact = f"{len(overlong)} of {total} prompts in data.{split} are over"
        fact += f" {data.max_prompt_tokens} tokens"
        if not prompts:
            raise InputError(f"{fact}. Raise data.max_prompt_tokens.")
        if data.overlong == "refuse":
            prompts[overlong[0]]  # raises, with the row's file, line and length
        fate = "dropped" if data.overlong == "drop" else data.overlong.replace("_", " at the ")
        notes.append(f"{fact} (data.max_prompt_tokens) and were {fate}")
    is_optional = config.rollout.brings_rewards or config.algorithm.distills
    found_remarks = remarks(files, data, tokenizer, config.reward, is_optional)
    return prompts, notes + omissions + found_remarks


def _refuse_overlong_images(
    rows: Rows, overlong: Indices, tokenizer: Tokenizer, data: Data
) -> None:
    first = np.intersect1d(overlong, rows_with_images(rows))[:1]
    for tokens in token_counts(rows, first, tokenizer, data, tokenizer.size):
        raise InputError(
            f"{rows[first[0]].where} has {tokens} tokens with its images, over "
            f"data.max_prompt_tokens={data.max_prompt_tokens}, and such a prompt can't be cut. "
            "Raise that, set data.overlong=drop, or make images smaller with data.image_kwargs."
        )


def open_files(names: list[str], data: Data, supervised: bool = False) -> list[Rows]:
    """With `supervised`, each row's response is set apart from its prompt."""
    keys = Keys(data.prompt_key, data.answer_key, data.source_key, data.response_key, supervised)
    keys = keys._replace(images=data.images_key)
    return [_open(name, keys) for name in names]


def _open(name: str, keys: Keys) -> Rows:
    if name.startswith(tasks.PREFIX):
        return keep_rows(name, tasks.task_rows(name))
    if objects.is_object(name):
        return passed_rows(name, keys)
    return read_rows(Path(name), keys)


def remarks(
    files: list[Rows],
    data: Data,
    tokenizer: Tokenizer | None,
    reward: Reward,
    optional_reward: bool = False,
) -> list[str]:
    """Rows that load, but that their author hardly meant.

    A reward is optional where episodes bring their own, and in distillation.
    """
    notes = [note for rows in files for note in rows.notes]

    def remark(text: str, applies: Callable[[Rows, Kind], object], fix: str = "") -> None:
        found = [(rows, kind) for rows in files for kind in rows.kinds if applies(rows, kind)]
        if found:
            first_rows, first_kind = found[0]
            where = first_rows[first_kind.first].where
            count = sum(kind.rows for _, kind in found)
            notes.append(f"{count} prompt(s) {text}, the first at {where}{fix}")

    def wrapped(rows: Rows, kind: Kind) -> bool:
        chat = Chat.of(rows[kind.first], data)
        return not kind.roles and tokenizer is not None and tokenizer.renderer.uses_template(chat)

    def asks_for_tags(row: Row) -> bool:
        return "<answer>" in str(Chat.of(row, data).messages)

    remark(
        "end with the assistant's message, which the model continues",
        lambda _, kind: kind.roles[-1:] == ("assistant",),
        ". If it is the answer and no prefill, remove it",
    )
    notes += unseen_fields(files) + absent_images(files, data)
    if data.template == "auto":
        remark(
            "of AReaL's get the chat template",
            lambda rows, kind: kind.source.startswith("areal/") and wrapped(rows, kind),
            ". AReaL adds none: for that, set data.template=none",
        )
    rules = {kind.source: rules_for(reward, kind.source) for rows in files for kind in rows.kinds}
    for source in rules:
        if optional_reward and not any(part.reference for part in reward.parts_for(source)):
            rules[source] = []
    remark("have no answer", lambda _, k: rules[k.source] and k.answer == "missing")
    remark("have an empty answer", lambda _, k: rules[k.source] and k.answer == "empty")
    remark(
        "don't ask for the <answer> tags that the code reward needs",
        lambda rows, k: "code" in rules[k.source] and not asks_for_tags(rows[k.first]),
        ". Ask for them, or set reward.function=builtin:code, which needs none",
    )
    return notes


def unseen_fields(files: list[Rows]) -> list[str]:
    """A note for each field that looks as if the model should see it."""
    places: dict[str, str] = {}
    counts = Counter[str]()
    for rows in files:
        for kind in rows.kinds:
            for name in kind.extras.unused_fields:
                places.setdefault(name, rows[kind.first].where)
                counts[name] += kind.rows
    return [
        f'{counts[name]} prompt(s) have a field "{name}" that the model doesn\'t see, the first '
        f"at {where}. If it should, put it in the prompt's text"
        for name, where in sorted(places.items())
    ]


def _examine(
    rows: Rows, image_key: str, config: Config, tokenizer: Tokenizer, vocab: int, scorer: Scorer
) -> tuple[Indices, list[Remark]]:
    """The checks that read many rows, made by one process. Gives overlong rows and remarks."""

    def write(folder: Path) -> None:
        # One row can't stand for others where the answer has parts, as code tests do.
        nested = np.array([kind.answer in ("object", "list") for kind in rows.kinds])
        for batch in rows.batches(np.flatnonzero(nested[rows.kind])):
            scorer.check(batch)
        omissions = find_omissions(rows, tokenizer.renderer, config.data)
        (folder / "omissions").write_bytes(pickle.dumps(omissions))
        np.save(folder / "overlong.npy", find_overlong(rows, tokenizer, config.data, vocab))

    data = config.data
    rendering = (data.template, data.template_kwargs, data.system_prompt, data.image_kwargs)
    settings = (data.max_prompt_tokens, rendering, config.reward.choices)
    key = (rows.key, image_key, tokenizer.fingerprint, vocab, settings, __version__)
    folder = made_once("checked", key, write)
    return np.load(folder / "overlong.npy"), pickle.loads((folder / "omissions").read_bytes())
