"""Lists the commands that a shell script would run when given no arguments. None is run."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import dropwhile
from pathlib import Path

from megarl.config.dialects import conditions, programs
from megarl.config.dialects.conditions import Truth, both, either, negated
from megarl.config.dialects.tokens import tokenize
from megarl.config.dialects.words import COMPUTED, UNSET, Variables, gap, gaps, known_text
from megarl.errors import InputError

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.S)
_ENDS = ("\n", ";", "&", "&&", "||", "|", "|&", ";;", ")", "")
_DECLARERS = ("export", "local", "readonly", "declare")
# What sends a command's output elsewhere, other than to nowhere.
_DIVERSION = re.compile(r"(?<!\|)\|(?!\|)|(?<!2)>(?! */dev/null)")
_MAX_TOKENS = 1_000_000  # functions that call each other could take for ever


@dataclass(frozen=True)
class Command:
    line: int
    words: list[str]  # expanded, with any assignments in front
    is_probe: bool = False  # it tests for an accelerator, and is taken to find NVIDIA GPUs


@dataclass
class _Call:
    """The call of a function that is being read."""

    hidden: dict[str, list[str] | None] = field(default_factory=dict)  # by its local variables
    returns: Truth = False  # whether it has met a `return`
    status: Truth = None  # that it returns


def read_commands(text: str, environment: Mapping[str, str], path: str = "") -> list[Command]:
    """The script's simple commands in order, without those in branches that are never taken."""
    known = {"HOME": str(Path.home()), "PWD": str(Path.cwd()), **environment}
    if path:
        known |= {"0": path, "BASH_SOURCE": path}
    variables = {name: [value] for name, value in known.items()}
    try:
        reader = _Reader(text.replace("\r\n", "\n").replace("\r", "\n"), environment, variables)
        reader.block(True, "")
    except RecursionError:
        raise InputError("the script nests too deeply.") from None
    return reader.commands


class _Reader:
    """A recursive-descent parser that follows the script's variables and collects its commands.

    Each method reads one construct. Its argument `reached` says whether the script gets there,
    and a method that returns a `Truth` says whether the construct succeeds.
    """

    def __init__(
        self, text: str, environment: Mapping[str, str], variables: Mapping[str, list[str]]
    ) -> None:
        self.tokens = list(tokenize(text))
        self.position = 0
        self.tokens_taken = 0
        self.environment = environment
        self.variables = Variables(variables, self.output_of)
        self.functions: dict[str, int] = {}  # the position of each one's body
        self.call: _Call | None = None
        self.commands: list[Command] = []
        self.printed: str | None = None  # so far, in a command substitution, while that is known

    def output_of(self, source: str) -> str | None:
        """What `$(source)` gives, if that is known."""
        if _DIVERSION.search(source):
            return None
        try:
            inner = _Reader(source, self.environment, self.variables)
            inner.variables.arguments = self.variables.arguments
            inner.printed = ""
            inner.block(True, "")
        except InputError:
            return None
        line = self.tokens[self.position - 1].line
        self.commands += [replace(each, line=line) for each in inner.commands if each.is_probe]
        return inner.printed

    def peek(self, ahead: int = 0) -> str:
        return self.tokens[min(self.position + ahead, len(self.tokens) - 1)].text

    def take(self, *wanted: str) -> str:
        """Consumes the next token, which must be one of `wanted` if any is named."""
        token, line = self.tokens[self.position]
        if not token or (wanted and token not in wanted):
            expected = " or ".join(wanted) or "more"
            found = repr(token) if token else "the end of the file"
            raise InputError(f"line {line}: expected {expected}, not {found}.")
        if self.tokens_taken > _MAX_TOKENS:
            raise InputError("the script's functions call each other too often.")
        self.position += 1
        self.tokens_taken += 1
        return token

    def take_until(self, *ends: str) -> list[str]:
        """Consumes the tokens up to and including one of `ends`. Returns the words before it."""
        words = []
        while self.peek() not in (*ends, ""):
            words.append(self.take())
        self.take(*ends)
        return [word for word in words if word != "\n"]

    def skip(self, *tokens: str) -> None:
        while self.peek() in tokens:
            self.take()

    def block(self, reached: Truth, *ends: str) -> Truth:
        """Reads commands up to one of `ends`, which it leaves."""
        status: Truth = True
        self.skip("\n", ";", "&")
        while self.peek() not in (*ends, ""):
            status = self.chain(reached)
            self.skip("\n", ";", "&")
        return status

    def chain(self, reached: Truth) -> Truth:
        """Reads commands that are joined by `&&`, `||` or pipes."""
        status = self.command(reached)
        while self.peek() in ("&&", "||", "|", "|&"):
            operator = self.take()
            self.skip("\n")
            if operator == "&&":
                right = self.command(both(reached, status))
                status = both(status, right)
            elif operator == "||":
                right = self.command(both(reached, negated(status)))
                status = either(status, right)
            else:
                status = self.command(reached)
        return status

    def command(self, reached: Truth) -> Truth:
        """Reads one command of any kind."""
        first = self.peek()
        if self.call and self.call.returns:
            reached = False
        if first == "!":
            self.take()
            return negated(self.command(reached))
        if first in ("[", "[[") or (first == "test" and self.peek(1).strip("(\n")):
            return self.test(reached)
        if first.startswith("(("):
            return self.arithmetic(reached, self.take()[2:-2])
        if first == "if":
            self.if_statement(reached)
        elif first == "case":
            self.case_statement(reached)
        elif first in ("for", "while", "until"):
            self.loop(reached)
        elif first in ("{", "("):
            return self.group(reached)
        elif first == "function" or (self.peek(1) == "(" and "=" not in first):
            self.function_definition()
        else:
            return self.simple_command(reached)
        return None

    def test(self, reached: Truth) -> Truth:
        line = self.tokens[self.position].line
        if self.peek() == "test":
            words = []
            while self.peek() not in _ENDS:
                words.append(self.take())
        else:
            words = self.take_until("]" * len(self.peek()))
        found = programs.probe(words) if words[1:2] in (["-e"], ["-c"]) else None
        if found is None:
            return conditions.holds(words[1:], self.variables, has_patterns=words[0] == "[[")
        if reached is not False:
            self.commands.append(Command(line, words, is_probe=True))
        return found

    def if_statement(self, reached: Truth) -> None:
        while True:
            keyword = self.take("if", "elif", "else", "fi")
            if keyword == "fi":
                return
            condition: Truth = True
            if keyword != "else":
                condition = self.block(reached, "then")
                self.take("then")
            self.block(both(reached, condition), "elif", "else", "fi")
            reached = both(reached, negated(condition))

    def case_statement(self, reached: Truth) -> None:
        subject = known_text(self.variables.text(self.take_until("in")[-1]))
        self.skip("\n")
        while self.peek() != "esac":
            words = self.take_until(")")
            patterns = [word for word in words if word not in "(|"]
            matches = None
            if subject is not None:
                matches = any(conditions.matches(subject, x, self.variables) for x in patterns)
            self.block(both(reached, matches), ";;", "esac")
            reached = both(reached, negated(matches))
            self.skip(";;", "\n")
        self.take()

    def loop(self, reached: Truth) -> None:
        """Reads a loop's body once. What it assigns depends on the turn, so it is unknown."""
        keyword = self.take()
        maybe_reached = both(reached, None)
        runs: Truth = None
        if keyword == "for":
            self.assign(maybe_reached, self.peek(), [""])
            self.take_until("do")
        else:
            condition = self.block(reached, "do")
            runs = negated(condition) if keyword == "until" else condition
            self.take("do")
        self.block(both(maybe_reached, runs), "done")
        self.take("done")

    def group(self, reached: Truth) -> Truth:
        closer = "}" if self.take() == "{" else ")"
        outer = dict(self.variables)
        status = self.block(reached, closer)
        self.take(closer)
        if closer == ")":  # a subshell's variables end with it
            self.variables.clear()
            self.variables.update(outer)
        return status

    def function_definition(self) -> None:
        self.skip("function")
        name = self.take()
        self.skip("(", ")", "\n")
        self.functions[name] = self.position
        self.command(reached=False)

    def function_call(self, reached: Truth, name: str, arguments: list[str]) -> Truth:
        after_call = self.position
        outer_call = self.call
        outer_arguments = self.variables.arguments
        self.position = self.functions[name]
        self.variables.arguments = arguments
        self.call = call = _Call()
        status = self.command(reached)
        self.restore(call.hidden)
        self.call = outer_call
        self.position = after_call
        self.variables.arguments = outer_arguments
        return status if call.returns is False else call.status

    def restore(self, values: Mapping[str, list[str] | None]) -> None:
        for name, items in values.items():
            if items is None:
                self.variables.pop(name, None)
            else:
                self.variables[name] = items

    def simple_command(self, reached: Truth) -> Truth:
        """Reads assignments, then a program and its arguments, and records them."""
        line = self.tokens[self.position].line
        if self.peek() in _ENDS:
            self.take("a command")  # raises
        words: list[str] = []
        only_assignments = True
        hidden: dict[str, list[str] | None] = {}  # by the assignments in front of a program
        if self.call and self.peek() == "local":
            hidden = self.call.hidden
        while self.peek() not in _ENDS:
            word = self.take()
            assignment = _ASSIGNMENT.fullmatch(word)
            if only_assignments and assignment:
                hidden.setdefault(assignment[1], self.variables.get(assignment[1]))
                words += self.assignment(reached, assignment)
            elif reached is not False:
                if only_assignments and word not in _DECLARERS and not word.startswith("-"):
                    only_assignments = False
                    is_program = "=" not in word and word not in self.functions
                    if is_program and all("=" in earlier for earlier in words):
                        self.restore(hidden)
                words += self.variables.fields(word)
        if not words:
            return True

        found = None if only_assignments else programs.probe(words)
        self.commands.append(Command(line, words, is_probe=found is not None))
        if not only_assignments and found is not False:
            self.follow_output(reached, words)
        if only_assignments:
            return True
        program, *arguments = list(dropwhile(_ASSIGNMENT.fullmatch, words)) or [":"]
        if program in self.functions:
            return self.function_call(reached, program, arguments)
        self.builtin(reached, program, arguments)
        return programs.status(words) if found is None else found

    def builtin(self, reached: Truth, program: str, arguments: list[str]) -> None:
        """Follows what one of the shell's own commands does to variables and functions."""
        number = int(arguments[0]) if "".join(arguments).isdecimal() else None
        item = re.match(r"(\w+)\[.*\]\+?=", program)
        if program == "shift":
            del self.variables.arguments[: 1 if number is None else number]
        elif program == "set" and arguments[:1] == ["--"] and reached:
            self.variables.arguments = arguments[1:]
        elif program in ("unset", "read", "mapfile", "readarray"):
            for name in arguments:
                self.assign(reached if program == "unset" else None, name, [gap(UNSET, name)])
        elif program == "let":
            self.arithmetic(reached, " ".join(arguments))
        elif program == "return" and self.call:
            is_known = reached and self.call.returns is False and number is not None
            self.call.status = number == 0 if is_known else None
            self.call.returns = reached
        elif item:  # one item of an array is set
            self.assign(both(reached, None), item[1], [""])

    def follow_output(self, reached: Truth, words: list[str]) -> None:
        """Adds what a command prints to `printed`, and follows a change of folder."""
        if self.printed is None:
            return
        folder = self.variables.text("$PWD")
        is_known = reached and not any(map(gaps, words))
        text = programs.output(words, folder) if is_known else None
        self.printed = None if text is None else self.printed + text
        if words[0] == "cd":
            self.variables["PWD"] = [os.path.normpath(os.path.join(folder, words[-1]))]

    def assignment(self, reached: Truth, match: re.Match[str]) -> list[str]:
        """Reads `name=value`, `name+=value` or an array. Returns the words for the command."""
        name, append, value = match.groups()
        items = list(self.variables.get(name, [])) if append else []
        if not value and self.peek() == "(":
            for word in self.take_until(")")[1:]:
                items += self.variables.fields(word)
            self.assign(reached, name, items, array=True)
            return []
        if reached is False:
            return []
        value = "".join(items[:1]) + self.variables.text(value)
        self.assign(reached, name, [value])
        return [f"{name}={value}"]

    def assign(self, reached: Truth, name: str, items: list[str], array: bool = False) -> None:
        """Sets a variable. Where the value can't be known, the environment's stands in for it."""
        if reached is False:
            return
        from_command = not array and any(not found.isidentifier() for found in gaps(items[0]))
        if reached is None or from_command:
            kind = UNSET if reached and known_text(items[0]) == "" else COMPUTED
            items = [self.environment.get(name, gap(kind, name))]
        self.variables[name] = items

    def arithmetic(self, reached: Truth, source: str) -> Truth:
        """Evaluates `((source))`. The variables that it changes become unknown."""
        for name in re.findall(r"([A-Za-z_]\w*) *(?:[-+*/%]?=(?!=)|\+\+|--)", source):
            self.assign(both(reached, None), name, [""])
        return conditions.is_nonzero(source, self.variables)
