"""The figures of a step's episodes, under verl's and TRL's tags where they have one."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import get_args

import numpy as np

from megarl.agents.outcome import Ending, Event
from megarl.cluster.world import World
from megarl.data.episode import Course
from megarl.data.summaries import Rows
from megarl.monitor.metrics import Metrics, spread

_FAILED_CALLS = ("unknown_tools", "bad_arguments", "tool_errors", "tool_timeouts")
_NUMBERS = np.dtype([("turns", int), ("ending", int), ("generating", float), ("waiting", float)])


def episode_metrics(own: Sequence[Course], world: World) -> Metrics:
    """Over all ranks' episodes, the failed ones included. All ranks call it."""
    episodes = _of_all_ranks(own, world)
    counts = _totals([course.counts for course in own], world)
    tool_seconds = _totals([course.tool_seconds for course in own], world)
    failed_calls = sum(counts[event] for event in _FAILED_CALLS)
    slowest = episodes[np.argmax(episodes["generating"] + episodes["waiting"])]
    timing = "timing_s/agent_loop"
    return {
        **_turns_and_endings(episodes),
        **{f"episodes/{event}": counts[event] for event in get_args(Event)},
        "tools/call_frequency": counts["tool_calls"] / len(episodes),
        "tools/failure_frequency": failed_calls / max(counts["tool_calls"], 1),
        **{f"tools/seconds/{tool}": total / len(episodes) for tool, total in tool_seconds.items()},
        **spread(f"{timing}/generate_sequences", episodes["generating"]),
        **spread(f"{timing}/tool_calls", episodes["waiting"]),
        f"{timing}/slowest/generate_sequences": float(slowest["generating"]),
        f"{timing}/slowest/tool_calls": float(slowest["waiting"]),
    }


def validation_episode_metrics(own: Sequence[Course], world: World) -> Metrics:
    metrics = _turns_and_endings(_of_all_ranks(own, world))
    return {f"val-aux/{tag}": value for tag, value in metrics.items()}


def _of_all_ranks(own: Sequence[Course], world: World) -> Rows:
    endings = get_args(Ending)
    records = [
        (each.num_turns, endings.index(each.ending), each.generate_seconds, each.wait_seconds)
        for each in own
    ]
    return world.join(np.array(records, _NUMBERS))


def _totals(own: Sequence[Mapping[str, float]], world: World) -> Metrics:
    """The sum of each name's values, over the records of all ranks."""
    return _summed(world.gather(dict(_summed(own))))


def _summed(records: Sequence[Mapping[str, float]]) -> Metrics:
    totals = defaultdict[str, float](int)
    for record in records:
        for name, value in record.items():
            totals[name] += value
    return totals


def _turns_and_endings(episodes: Rows) -> Metrics:
    return {
        **spread("num_turns", episodes["turns"]),
        **{
            f"episodes/ended/{ending}": int(np.count_nonzero(episodes["ending"] == place))
            for place, ending in enumerate(get_args(Ending))
        },
    }
