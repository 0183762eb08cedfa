"""Finds the training command in a shell script, or in a pasted list of keys."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from megarl.config.dialects.shell import Command, read_commands
from megarl.config.dialects.words import known_text, readable
from megarl.errors import InputError

_DOTTED_KEY = re.compile(r"[+~]*\w+(\.\w+)+=")
_ENTRY = re.compile(
    r"[\w./-]*\bmain_\w*(ppo|dapo)\w*(\.py)?|[\w./-]*(_main_ppo|sft_trainer\w*)(\.py)?"
)
_KNOWN_ENTRIES = re.compile(
    r"\b(main_ppo(_sync|_v0)?|main_dapo|async_main_ppo|main_async_ppo|fully_async_main"
    r"|sft_trainer(_ray)?)(\.py)?$"
)
_LAUNCHER_SIZE = re.compile(r"--(nnodes|nproc[-_]per[-_]node)[= ](\d+)\b")
_AREAL_KEY = re.compile(r"(ppo|dataset|exp_ctrl|actor|ref)\.|(allocation_mode|group_size|n_nodes)=")
_TRAINING_KEY = re.compile(r"\+*(actor_rollout_ref|ppo)\.[\w.]+=")


@dataclass
class Script:
    """The training command that a file holds."""

    arguments: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    entry: str = ""  # the program, if one is named

    @property
    def dialect(self) -> str:
        if any("actor_rollout_ref" in argument for argument in self.arguments):
            return "verl"
        if "main_async_ppo" in self.entry or any(map(_AREAL_KEY.match, self.arguments)):
            return "areal"
        return "verl"


def read_script(text: str, environment: Mapping[str, str], path: str = "") -> Script:
    """The file's one training command, with the lines of loose keys that follow it."""
    commands = read_commands(text, environment, path)
    key_lines = [command for command in commands if _is_key_line(command, text)]
    call = _training_call([command for command in commands if command not in key_lines])
    if not any(_DOTTED_KEY.match(word) for command in key_lines for word in command.words):
        key_lines = []  # they are plain variables
    if not call and not key_lines:
        raise InputError("it holds no verl or AReaL command, and no list of KEY=VALUE.")

    script = Script()
    if call and key_lines and text.startswith("#!"):
        script.warnings.append(
            f"The keys from line {key_lines[-1].line} are not joined to the command by a "
            "backslash, so the shell never passed them on. They are translated all the same."
        )
    words = []
    for command in commands:
        if command in key_lines and (not call or command.line > call.line):
            words += command.words
        elif command == call:
            script.entry, arguments = _split_call(command.words)
            words += _launcher_sizes(command.words) + arguments
        elif command.is_probe:
            script.warnings.append(
                f"Line {command.line} probes the machine. It is taken to have NVIDIA GPUs, and no "
                "other accelerator."
            )
        elif command.words[0] in ("source", ".", "cd", "eval"):
            script.warnings.append(_not_followed(command))
    if script.entry and not _KNOWN_ENTRIES.search(script.entry):
        script.warnings.append(
            f"{readable(script.entry)} is no program that megarl knows. Only its keys are "
            "translated, not what its own code or defaults change."
        )
    for word in words:
        if known_text(word) == "":
            script.warnings.append(f"{readable(word)} is not set, so it adds no keys.")
    script.arguments = _rejoin_lists([word for word in words if known_text(word) != ""])
    return script


def _training_call(commands: list[Command]) -> Command | None:
    calls = [command for command in commands if _is_training(command)]
    if len(calls) > 1:
        lines = ", ".join(str(call.line) for call in calls)
        raise InputError(f"lines {lines} each hold a training command. Keep one in the file.")
    return calls[0] if calls else None


def _not_followed(command: Command) -> str:
    """The warning for a command whose effect on the script is left out."""
    effect = "paths start from here" if command.words[0] == "cd" else "export what it sets"
    start = readable(" ".join(command.words[:2]))
    return f"Line {command.line}, `{start}`, was not followed: {effect}."


def _is_key_line(command: Command, text: str) -> bool:
    """Whether a line of the script `text` is only keys, as in a pasted list."""
    first = command.words[0]
    if _DOTTED_KEY.match(first):
        return True
    # AReaL's `group_size=8` reads as an assignment too, but no line uses that variable.
    assignment = re.match(r"([a-z]\w*)=", first)
    if not assignment:
        return False
    name = assignment[1]
    is_used = re.search(rf"\$\{{?{name}\b|\(\(.*\b{name}\b", text)
    return not is_used and all("=" in word for word in command.words)


def _is_training(command: Command) -> bool:
    words = command.words
    if words[0] in ("echo", "printf", "export", "local") or all("=" in word for word in words):
        return False
    if any(map(_TRAINING_KEY.match, words)):
        return True
    runs_python = any("python" in word or "torchrun" in word for word in words)
    return runs_python and any(map(_ENTRY.fullmatch, words))


def _split_call(words: list[str]) -> tuple[str, list[str]]:
    """Splits a command into its program and its arguments. A launcher in front is dropped."""
    key_positions = [index for index, word in enumerate(words) if _DOTTED_KEY.match(word)]
    first_key = min(key_positions, default=len(words))
    for index in reversed(range(first_key)):
        if words[index].endswith(".py") or words[index - 1] == "-m":
            return words[index], words[index + 1 :]
        if words[index] in ("verl", "areal"):  # megarl's own commands
            return "", words[index + 1 :]
    return words[0], [word for word in words[1:] if "=" in word]


def _launcher_sizes(words: list[str]) -> list[str]:
    """torchrun's nodes and ranks as verl's keys, unless the command has those."""
    sizes = []
    for flag, count in _LAUNCHER_SIZE.findall(" ".join(words)):
        key = "trainer.nnodes" if flag == "nnodes" else "trainer.n_gpus_per_node"
        if not any(word.startswith(f"{key}=") for word in words):
            sizes.append(f"{key}={count}")
    return sizes


def _rejoin_lists(words: list[str]) -> list[str]:
    """Joins the parts of a pasted `[a, b]`, which the shell splits at the space."""
    joined: list[str] = []
    for word in words:
        if joined and joined[-1].count("[") > joined[-1].count("]") and "=" not in word:
            joined[-1] += word
        else:
            joined.append(word)
    return joined
