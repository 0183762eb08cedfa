"""From the files that a setting names to prompts that are checked and ready to draw."""

from collections.abc import Sequence
from pathlib import Path

from megarl.config.schema import Config
from megarl.data.files import Row, read_rows
from megarl.data.prompts import Prompt, tokenise
from megarl.data.tokenizer import Tokenizer
from megarl.errors import InputError
from megarl.examples import tasks
from megarl.rewards.scorer import Scorer


def load_prompts(
    config: Config, split: str, tokenizer: Tokenizer, vocab: int, scorer: Scorer
) -> tuple[Sequence[Prompt], list[str]]:
    """Those of `data.train` or `data.val`, and what the user should hear about them."""
    rows, limit, notes = _read(getattr(config.data, split)), config.data.max_prompt_tokens, []
    scorer.check(rows)
    prompts = tokenise(rows, tokenizer, limit, vocab)
    if dropped := len(rows) - len(prompts):
        fact = f"{dropped} of {len(rows)} prompts in data.{split} are over {limit} tokens"
        if not prompts:
            raise InputError(f"{fact}. Raise data.max_prompt_tokens.")
        notes.append(f"{fact} (data.max_prompt_tokens) and were dropped")
    blank = [row for row in rows if row.ground_truth == ""]
    if blank and not config.reward.function:
        notes.append(f"{len(blank)} prompt(s) have an empty answer, the first at {blank[0].where}")
    return prompts, notes


def _read(names: list[str]) -> list[Row]:
    files = (
        tasks.task_rows(n) if n.startswith(tasks.PREFIX) else read_rows(Path(n)) for n in names
    )
    return [row for rows in files for row in rows]
