"""What can be checked of a run's episodes before a weight is loaded."""

import asyncio
from collections.abc import Iterable

import numpy as np

from megarl.agents.episode import Context
from megarl.agents.loading import load_agent
from megarl.agents.loops import BuiltinAgent
from megarl.config.schema import Config
from megarl.data.prompts import find_overlong
from megarl.data.rendering import Chat
from megarl.data.row import Row
from megarl.data.store import Rows
from megarl.data.tokenizer import Tokenizer
from megarl.errors import InputError
from megarl.inputs import open_files
from megarl.rewards.scorer import Scorer
from megarl.rollout.episodes.scoring import names_function


class OptionalScorer(Scorer):
    """For a run whose episodes bring rewards of their own, so that its rows need no answers."""

    def check(self, rows: Iterable[Row]) -> None:
        super().check(row for row in rows if names_function(self._settings, row))


def check_episodes(config: Config, tokenizer: Tokenizer, files: list[str]) -> list[str]:
    """Loads the users' code, and tries each row of `files` on it. Returns notes for the user."""
    context = Context(config.rollout, config.data, tokenizer)
    try:
        agent = load_agent(context, config.reward.sandbox)
    finally:
        asyncio.run(context.close())
    notes = list(agent.notes)
    for rows in open_files(files, config.data):
        for batch in rows.batches(np.arange(len(rows))):
            for row in batch:
                agent.check_row(row)
        if isinstance(agent, BuiltinAgent) and agent.tools:
            notes += _check_room(rows, agent, context, config.rollout.stages[0].tokens)
    return notes


def _check_room(
    rows: Rows, agent: BuiltinAgent, context: Context, response_tokens: int
) -> list[str]:
    """Looks at what the tools' schemas, which `data.overlong` doesn't see, leave for responses.

    The first row's schemas stand for those of all rows.
    """
    data = context.data
    writer = context.writer
    chat = Chat.of(rows[0], data)
    bare = len(writer.prompt(chat, chat.messages, chat.tools).ids)
    added = len(writer.prompt(chat, chat.messages, agent.schemas(rows[0])).ids) - bare
    if added <= 0:
        return []
    fact = f"the tools' schemas add {added} tokens to the prompts in {rows.name}"
    fix = f"Raise data.max_prompt_tokens to {data.max_prompt_tokens + added}"
    if min(bare, data.max_prompt_tokens) + added >= data.max_prompt_tokens + response_tokens:
        raise InputError(f"rollout.tools: {fact}, which leaves no room for a response. {fix}.")
    tighter = data.model_copy(update={"max_prompt_tokens": data.max_prompt_tokens - added})
    tokenizer = writer.tokenizer
    crowded = len(find_overlong(rows, tokenizer, tighter, tokenizer.size))
    if not crowded:
        return []
    return [
        f"{fact}. With them, {crowded} prompt(s) are over data.max_prompt_tokens, and take the "
        f"rest from their responses. {fix}"
    ]
