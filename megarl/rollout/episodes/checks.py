"""What can be checked of a run's episodes before a weight is loaded."""

import asyncio
from collections.abc import Iterable

import numpy as np

from megarl.agents.episode import Context
from megarl.agents.loading import check_row, load_agent
from megarl.config.schema import Config
from megarl.data.row import Row
from megarl.data.tokenizer import Tokenizer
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
    for rows in open_files(files, config.data):
        for batch in rows.batches(np.arange(len(rows))):
            for row in batch:
                check_row(agent, row)
    return agent.notes
