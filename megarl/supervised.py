"""From the files of a supervised run to rows that are checked and ready to draw."""

import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from megarl import __version__
from megarl.config.schema import Config
from megarl.data.demonstrations import Demonstrator, Survey
from megarl.data.image_checks import absent_images, check_images
from megarl.data.omissions import Remark, find_omissions
from megarl.data.prompts import Prompt, Prompts
from megarl.data.store import Rows, made_once
from megarl.data.tokenizer import Tokenizer
from megarl.errors import InputError
from megarl.inputs import open_files, unseen_fields

_LIMITS = "data.max_prompt_tokens + rollout.max_response_tokens"


class ValidationFiles(NamedTuple):
    """The names in `data.val`, by what their rows are for."""

    by_loss: list[str]  # they have responses
    by_reward: list[str]


def demonstrator_of(config: Config, tokenizer: Tokenizer) -> Demonstrator:
    limit = config.data.max_prompt_tokens + config.rollout.stages[0].tokens
    return Demonstrator(tokenizer, config.data, limit)


def validation_files(config: Config) -> ValidationFiles:
    """A file's first row decides."""
    found = ValidationFiles([], [])
    names = config.data.val
    for name, rows in zip(names, open_files(names, config.data, supervised=True), strict=True):
        (found.by_loss if rows[0].response else found.by_reward).append(name)
    return found


def load_demonstrations(
    config: Config, split: str, names: list[str], tokenizer: Tokenizer, vocab: int
) -> tuple[Sequence[Prompt], list[str]]:
    """The rows of some files of `data.train` or `data.val`, and what the user should hear."""
    data = config.data
    demonstrator = demonstrator_of(config, tokenizer)
    files = open_files(names, data, supervised=True)
    notes = unseen_fields(files) + absent_images(files, data)
    dropped = []
    overlong = 0
    total = 0
    for rows in files:
        survey, file_notes = examine(rows, demonstrator, vocab)
        if survey.overlong and data.overlong == "refuse":
            raise InputError(
                f"{rows[survey.overlong[0]].where} has over {demonstrator.limit} tokens "
                f"({_LIMITS}). Raise either, or set data.overlong to drop or cut_end."
            )
        lost = survey.overlong if data.overlong == "drop" else survey.untrainable
        dropped += [total + index for index in lost]
        overlong += len(survey.overlong)
        total += len(rows)
        notes += file_notes

    if overlong:
        fact = f"{overlong} of {total} chats in data.{split} are over {demonstrator.limit} tokens"
        if len(dropped) == total:
            raise InputError(f"{fact}. Raise {_LIMITS}.")
        fates = {"dropped": len(dropped), "cut at the end": overlong - len(dropped)}
        fate = ", ".join(f"{count} were {fate}" for fate, count in fates.items() if count)
        notes.append(f"{fact} ({_LIMITS}): {fate}")
    # Only `megarl verify` generates from these prompts, and their ends will do for that.
    settings = data.model_copy(update={"overlong": "cut_start"})
    return Prompts(files, np.array(dropped, np.int64), tokenizer, settings), notes


def examine(rows: Rows, demonstrator: Demonstrator, vocab: int) -> tuple[Survey, list[str]]:
    """The checks that read every row, made by one process, and the notes that they give."""
    tokenizer = demonstrator.tokenizer
    data = demonstrator.settings

    def write(folder: Path) -> None:
        survey = demonstrator.survey(rows, vocab)
        omissions = find_omissions(rows, tokenizer.renderer, data)
        (folder / "found").write_bytes(pickle.dumps((survey, omissions)))

    settings = (demonstrator.limit, data.template, data.template_kwargs, data.system_prompt)
    content = (rows.key, check_images(rows, data.max_image_pixels), data.image_kwargs)
    key = (content, tokenizer.fingerprint, tokenizer.stop_ids, vocab, settings, __version__)
    found: tuple[Survey, list[Remark]]
    found = pickle.loads((made_once("chats", key, write) / "found").read_bytes())
    survey, omissions = found

    notes = [*rows.notes, *(remark.note(rows) for remark in omissions)]
    if survey.split:
        notes.append(
            f"{survey.split} chat(s) in {rows.name} are trained as several sequences, since the "
            "prompt of a later turn doesn't hold an earlier one as it was generated"
        )
    stops = {tokenizer.decode_prompt([stop]) for stop in tokenizer.stop_ids}
    for ending in sorted(survey.endings - stops):
        notes.append(
            f"turns in {rows.name} end with {ending}, at which generation doesn't stop. Add its "
            "id to eos_token_id in the model's generation_config.json"
        )
    return survey, notes
