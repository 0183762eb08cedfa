"""What a rank and its episode worker tell each other."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from megarl.config.schema import Config
from megarl.data.episode import Course, Transcript
from megarl.data.image_processor import Placed
from megarl.data.prompts import Prompt
from megarl.data.sample import Finish, Ids, Key


@dataclass(frozen=True)
class Setup:
    """The first message to a worker."""

    config: Config
    tokenizer_folder: Path
    sources: dict[Path, bytes]  # the users' code, as it was when the run started


@dataclass(frozen=True)
class Start:
    """The command to play an episode."""

    episode: Key
    prompt: Prompt
    max_response_tokens: int


@dataclass(frozen=True)
class Expire:
    """The command to end an episode that has had its time."""

    episode: Key


@dataclass(frozen=True)
class Answer:
    """What the engine sampled for an `Ask`."""

    call: int
    ids: list[int]
    finish: Finish


@dataclass(frozen=True)
class Ready:
    """A worker's first message: it has loaded the users' code, or says why it can't."""

    problem: str = ""


@dataclass(frozen=True)
class Alive:
    """A worker's heartbeat."""


@dataclass(frozen=True)
class Ask:
    """An episode's call of the model."""

    episode: Key
    call: int  # no other of this rank's calls has this number
    ids: Ids
    max_tokens: int
    stop: tuple[str, ...]
    images: tuple[Placed, ...] = ()
    known: int = 0  # how many of the ids earlier calls of its line have read or sampled


@dataclass(frozen=True)
class Withdraw:
    """An episode no longer waits for a call."""

    call: int


class LineRecord(NamedTuple):
    """One token sequence of an episode. The rank has kept the rest of what each call sampled."""

    prompt_ids: Ids
    response_ids: Ids
    spans: Ids
    calls: list[int]  # one for each span


@dataclass(frozen=True)
class Ended:
    """An episode's last message."""

    episode: Key
    lines: list[LineRecord]
    course: Course
    transcript: Transcript


Command = Start | Expire | Answer
Report = Ready | Alive | Ask | Withdraw | Ended
