"""The figures of a step's episodes, under verl's and TRL's tags where they have one."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import get_args

from megarl.agents.outcome import Ending, Event
from megarl.data.episode import Course
from megarl.monitor.metrics import Metrics, spread

_FAILED_CALLS = ("unknown_tools", "bad_arguments", "tool_errors", "tool_timeouts")


def episode_metrics(courses: Sequence[Course]) -> Metrics:
    """Over all episodes, the failed ones included."""
    counts = Counter[str]()
    tool_seconds = defaultdict[str, float](float)
    for course in courses:
        counts.update(course.counts)
        for tool, seconds in course.tool_seconds.items():
            tool_seconds[tool] += seconds
    failed_calls = sum(counts[event] for event in _FAILED_CALLS)
    slowest = max(courses, key=lambda course: course.generate_seconds + course.wait_seconds)
    timing = "timing_s/agent_loop"
    return {
        **_turns_and_endings(courses),
        **{f"episodes/{event}": counts[event] for event in get_args(Event)},
        "tools/call_frequency": counts["tool_calls"] / len(courses),
        "tools/failure_frequency": failed_calls / max(counts["tool_calls"], 1),
        **{f"tools/seconds/{tool}": total / len(courses) for tool, total in tool_seconds.items()},
        **spread(f"{timing}/generate_sequences", [course.generate_seconds for course in courses]),
        **spread(f"{timing}/tool_calls", [course.wait_seconds for course in courses]),
        f"{timing}/slowest/generate_sequences": slowest.generate_seconds,
        f"{timing}/slowest/tool_calls": slowest.wait_seconds,
    }


def validation_episode_metrics(courses: Sequence[Course]) -> Metrics:
    return {f"val-aux/{tag}": value for tag, value in _turns_and_endings(courses).items()}


def _turns_and_endings(courses: Sequence[Course]) -> Metrics:
    endings = Counter(course.ending for course in courses)
    return {
        **spread("num_turns", [course.num_turns for course in courses]),
        **{f"episodes/ended/{ending}": endings[ending] for ending in get_args(Ending)},
    }
