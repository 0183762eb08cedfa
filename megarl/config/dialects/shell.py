"""Lists the commands that a shell script would run when given no arguments. None is run."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from megarl.config.dialects import programs
from megarl.config.dialects.words import (
    COMPUTED,
    UNSET,
    Variables,
    gap,
    gaps,
    known_text,
    piece_end,
)
from megarl.errors import InputError

Truth = bool | None  # None: only running the script would tell
_BLANK = re.compile(r"(?:[ \t\xa0]|\\\n|\\\Z)*(?:#.*)?")
_OPERATOR = re.compile(r"\d*(?:<<<|<<-?|[<>]&|>>|[<>])|&>>?|&&|\|[|&]|;;|[;&|()\n]")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.S)
_ENDS = ("\n", ";", "&", "&&", "||", "|", "|&", ";;", ")", "")
_DECLARERS = ("export", "local", "readonly", "declare")
_COMPARISONS = {"-eq": "==", "-ne": "!=", "-lt": "<", "-le": "<=", "-gt": ">", "-ge": ">="}
_REDIRECTION = re.compile(r"[\d&]?[<>]+[&-]?")
# What sends a command's output elsewhere, other than to nowhere.
_DIVERSION = re.compile(r"(?<!\|)\|(?!\|)|(?<!2)>(?! */dev/null)")
_MAX_TOKENS = 1_000_000  # functions that call each other could take for ever


@dataclass(frozen=True)
class Command:
    line: int
    words: list[str]  # expanded, with any assignments in front
    is_probe: bool = False  # it tests for an accelerator, and is taken to find NVIDIA GPUs


class _Token(NamedTuple):
    text: str  # empty at the end of the file
    line: int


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


def _tokens(text: str) -> Iterator[_Token]:
    """The words, as typed, and the operators. Redirections and here-documents are dropped."""
    position = 0
    line = 1
    redirection = ""  # the operator whose target is the next token
    delimiters: list[str] = []  # of the here-documents that start on the next line
    while True:
        start = next(_BLANK.finditer(text, position)).end()
        if start >= len(text):
            break
        line += text.count("\n", position, start)
        position = _token_end(text, start)
        token = text[start:position]
        if redirection:
            if redirection in ("<<", "<<-"):
                delimiters.append(token.strip("'\"\\"))
            redirection = ""
        elif _REDIRECTION.fullmatch(token):
            redirection = token
        else:
            without_continuation = re.sub(r"(?<!\\)(\\\n)+\Z", "", token)
            yield _Token(without_continuation, line)
        while token == "\n" and delimiters:
            position = _here_document_end(text, position, delimiters.pop(0))
        line += text.count("\n", start, position)
    yield _Token("", line)


def _token_end(text: str, start: int) -> int:
    if text.startswith(("((", "<(", ">("), start):
        return piece_end(text, text.index("(", start))
    operator = _OPERATOR.match(text, start)
    if operator:
        return operator.end()
    end = start
    while end < len(text) and text[end] not in " \t\xa0\n;&|()<>":
        end = piece_end(text, end)
    return end


def _here_document_end(text: str, start: int, delimiter: str) -> int:
    last_line = re.compile(rf"^\t*{re.escape(delimiter)}$|\Z", re.M)
    return next(last_line.finditer(text, start)).end()


def _not(a: Truth) -> Truth:
    return None if a is None else not a


def _and(a: Truth, b: Truth) -> Truth:
    if False in (a, b):
        return False
    return None if None in (a, b) else True


def _or(a: Truth, b: Truth) -> Truth:
    return _not(_and(_not(a), _not(b)))


class _Reader:
    """A recursive-descent parser that follows the script's variables and collects its commands.

    Each method reads one construct. Its argument `reached` says whether the script gets there,
    and a method that returns a `Truth` says whether the construct succeeds.
    """

    def __init__(
        self, text: str, environment: Mapping[str, str], variables: Mapping[str, list[str]]
    ) -> None:
        self.tokens = list(_tokens(text))
        self.position = 0
        self.tokens_taken = 0
        self.environment = environment
        self.variables = Variables(variables, self.output_of)
        self.functions: dict[str, int] = {}  # the position of each one's body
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
                right = self.command(_and(reached, status))
                status = _and(status, right)
            elif operator == "||":
                right = self.command(_and(reached, _not(status)))
                status = _or(status, right)
            else:
                status = self.command(reached)
        return status

    def command(self, reached: Truth) -> Truth:
        """Reads one command of any kind."""
        first = self.peek()
        if first == "!":
            self.take()
            return _not(self.command(reached))
        if first in ("[", "[["):
            line = self.tokens[self.position].line
            words = self.take_until("]" if first == "[" else "]]")
            found = programs.probe(words) if words[1:2] in (["-e"], ["-c"]) else None
            if found is not None and reached is not False:
                self.commands.append(Command(line, words, is_probe=True))
            return self.test(words[1:], first == "[[") if found is None else found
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

    def if_statement(self, reached: Truth) -> None:
        while True:
            keyword = self.take("if", "elif", "else", "fi")
            if keyword == "fi":
                return
            condition: Truth = True
            if keyword != "else":
                condition = self.block(reached, "then")
                self.take("then")
            self.block(_and(reached, condition), "elif", "else", "fi")
            reached = _and(reached, _not(condition))

    def case_statement(self, reached: Truth) -> None:
        subject = known_text(self.variables.text(self.take_until("in")[-1]))
        self.skip("\n")
        while self.peek() != "esac":
            words = self.take_until(")")
            patterns = [self.variables.text(word) for word in words if word not in "(|"]
            matches = None
            if subject is not None:
                matches = any(fnmatchcase(subject, pattern) for pattern in patterns)
            self.block(_and(reached, matches), ";;", "esac")
            reached = _and(reached, _not(matches))
            self.skip(";;", "\n")
        self.take()

    def loop(self, reached: Truth) -> None:
        """Reads a loop's body once. What it assigns depends on the turn, so it is unknown."""
        keyword = self.take()
        maybe_reached = _and(reached, None)
        runs: Truth = None
        if keyword == "for":
            self.assign(maybe_reached, self.peek(), [""])
            self.take_until("do")
        else:
            condition = self.block(reached, "do")
            runs = _not(condition) if keyword == "until" else condition
            self.take("do")
        self.block(_and(maybe_reached, runs), "done")
        self.take("done")

    def group(self, reached: Truth) -> Truth:
        closer = "}" if self.take() == "{" else ")"
        status = self.block(reached, closer)
        self.take(closer)
        return status

    def function_definition(self) -> None:
        self.skip("function")
        name = self.take()
        self.skip("(", ")", "\n")
        self.functions[name] = self.position
        self.command(reached=False)

    def function_call(self, reached: Truth, name: str, arguments: list[str]) -> None:
        after_call = self.position
        outer_arguments = self.variables.arguments
        self.position = self.functions[name]
        self.variables.arguments = arguments
        self.command(reached)
        self.position = after_call
        self.variables.arguments = outer_arguments

    def simple_command(self, reached: Truth) -> Truth:
        """Reads assignments, then a program and its arguments, and records them."""
        line = self.tokens[self.position].line
        if self.peek() in _ENDS:
            self.take("a command")  # raises
        words: list[str] = []
        only_assignments = True
        while self.peek() not in _ENDS:
            word = self.take()
            assignment = _ASSIGNMENT.fullmatch(word)
            if only_assignments and assignment:
                words += self.assignment(reached, assignment)
            elif reached is not False:
                if word not in _DECLARERS and not word.startswith("-"):
                    only_assignments = False
                words += self.variables.fields(word)
        if not words:
            return True

        found = None if only_assignments else programs.probe(words)
        self.commands.append(Command(line, words, is_probe=found is not None))
        if not only_assignments and found is not False:
            self.follow_output(reached, words)
        program, *arguments = words
        if program in self.functions:
            self.function_call(reached, program, arguments)
        elif program == "shift":
            del self.variables.arguments[
                : int(arguments[0]) if "".join(arguments).isdecimal() else 1
            ]
        elif program in ("unset", "read"):
            for name in arguments:
                self.assign(reached if program == "unset" else None, name, [gap(UNSET, name)])
        if only_assignments:
            return True
        return programs.status(words) if found is None else found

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
            self.assign(_and(reached, None), name, [""])
        value = known_text(self.variables.arithmetic(source))
        return None if value is None else value != "0"

    def test(self, words: list[str], has_patterns: bool) -> Truth:
        """Evaluates the words between `[` and `]`, or with patterns between `[[` and `]]`."""
        if "(" in words:
            return None
        for signs, combine in ((("||", "-o"), _or), (("&&", "-a"), _and)):
            for index, word in enumerate(words):
                if word in signs and index:
                    first = self.test(words[:index], has_patterns)
                    return combine(first, self.test(words[index + 1 :], has_patterns))
        match [known_text(self.variables.text(word)) for word in words]:
            case ["!", _, *_]:
                return _not(self.test(words[1:], has_patterns))
            case [str(text)] | ["-n", str(text)]:
                return bool(text)
            case ["-z", str(text)]:
                return not text
            case [str(left), "=" | "==" | "!=" as sign, str(right)]:
                is_pattern = has_patterns and not re.fullmatch(r"""(["']).*\1""", words[2])
                is_same = fnmatchcase(left, right) if is_pattern else left == right
                return is_same == (sign != "!=")
            case [str(left), str(sign), str(right)] if sign in _COMPARISONS:
                return self.arithmetic(False, f"{left} {_COMPARISONS[sign]} {right}")
        return None
