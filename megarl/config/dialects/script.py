"""Finds the training command in a shell script, or in a pasted list of keys."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from megarl.config.dialects.shell import Command, read_commands
from megarl.config.dialects.words import settled, shown
from megarl.errors import InputError

_DOTTED = re.compile(r"[+~]*\w+(\.\w+)+=")
_ENTRY = re.compile(r"[\w./-]*\bmain_\w*(ppo|dapo)\w*(\.py)?|[\w./-]*_main_ppo(\.py)?")
_KNOWN_ENTRIES = re.compile(r"\b(main_ppo|main_dapo|async_main_ppo|main_async_ppo)(\.py)?$")
_AREAL = re.compile(r"(ppo|dataset|exp_ctrl|actor|ref)\.|(allocation_mode|group_size|n_nodes)=")
_OF_RL = re.compile(r"\+*(actor_rollout_ref|ppo)\.[\w.]+=")


@dataclass
class Script:
    arguments: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    entry: str = ""  # the program, if one is named

    @property
    def dialect(self) -> str:
        areal = "main_async_ppo" in self.entry or any(map(_AREAL.match, self.arguments))
        return (
            "areal"
            if areal and not any("actor_rollout_ref" in a for a in self.arguments)
            else "verl"
        )


def read_script(text: str, environment: Mapping[str, str]) -> Script:
    commands, script = read_commands(text, environment), Script()
    loose = [command for command in commands if _is_list_line(command, text)]
    calls = [c for c in commands if c not in loose and _is_training(c)]
    if len(calls) > 1:
        lines = ", ".join(str(call.line) for call in calls)
        raise InputError(f"lines {lines} each hold a training command. Keep one in the file.")
    if not any(_DOTTED.match(word) for command in loose for word in command.words):
        loose = []  # plain variables
    if not calls and not loose:
        raise InputError("it holds no verl or AReaL command, and no list of KEY=VALUE.")
    if calls and loose and text.startswith("#!"):
        script.warnings.append(
            f"The keys from line {loose[-1].line} are not joined to the command by a backslash, "
            "so the shell never passed them on. They are translated all the same."
        )
    for command in commands:
        if command in loose and (not calls or command.line > calls[0].line):
            script.arguments += command.words
        elif command in calls:
            script.entry, after = _split_call(command.words)
            script.arguments += after
        elif command.words[0] in ("source", ".", "cd", "eval"):
            effect = "paths start from here" if command.words[0] == "cd" else "export what it sets"
            what = shown(" ".join(command.words[:2]))
            script.warnings.append(f"Line {command.line}, `{what}`, was not followed: {effect}.")
    if script.entry and not _KNOWN_ENTRIES.search(script.entry):
        script.warnings.append(
            f"{shown(script.entry)} is no program that megarl knows. Only its keys are translated, "
            "not what its own code or defaults change."
        )
    for word in script.arguments:
        if settled(word) == "":
            script.warnings.append(f"{shown(word)} is not set, so it adds no keys.")
    script.arguments = _rejoin([word for word in script.arguments if settled(word) != ""])
    return script


def _is_list_line(command: Command, text: str) -> bool:
    """AReaL's `group_size=8` reads as an assignment too, but no line uses that variable."""
    first = command.words[0]
    name = re.match(r"([a-z]\w*)=", first)
    unused = name and not re.search(rf"\$\{{?{name[1]}\b|\(\(.*\b{name[1]}\b", text)
    return bool(_DOTTED.match(first) or (unused and all("=" in w for w in command.words)))


def _is_training(command: Command) -> bool:
    if command.words[0] in ("echo", "printf", "export", "local") or all(
        "=" in word for word in command.words
    ):
        return False
    runs = any("python" in word for word in command.words)
    return any(_OF_RL.match(w) or (runs and _ENTRY.fullmatch(w)) for w in command.words)


def _split_call(words: list[str]) -> tuple[str, list[str]]:
    """The program, and what follows it. A launcher in front has no say in the result."""
    first_key = next((i for i, word in enumerate(words) if _DOTTED.match(word)), len(words))
    for at in reversed(range(first_key)):
        if words[at].endswith(".py") or words[at - 1] == "-m":
            return words[at], words[at + 1 :]
        if words[at] in ("verl", "areal"):  # megarl's own commands
            return "", words[at + 1 :]
    return words[0], [word for word in words[1:] if "=" in word]


def _rejoin(words: list[str]) -> list[str]:
    """A pasted `[a, b]` falls apart at its space."""
    joined: list[str] = []
    for word in words:
        if joined and joined[-1].count("[") > joined[-1].count("]") and "=" not in word:
            joined[-1] += word
        else:
            joined.append(word)
    return joined
