"""The commands that a shell script would run when given no arguments. None is run."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from megarl.config.dialects.words import COMPUTED, UNSET, Variables, gap, gaps, piece_end, settled
from megarl.errors import InputError

Truth = bool | None  # None: only running the script would tell
_BLANK = re.compile(r"(?:[ \t\xa0]|\\\n|\\\Z)*(?:#.*)?")
_OPERATOR = re.compile(r"\d*(?:<<<|<<-?|[<>]&|>>|[<>])|&>>?|&&|\|[|&]|;;|[;&|()\n]")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.S)
_ENDS = ("\n", ";", "&", "&&", "||", "|", "|&", ";;", ")", "")
_DECLARERS = ("export", "local", "readonly", "declare")
_COMPARISONS = {"-eq": "==", "-ne": "!=", "-lt": "<", "-le": "<=", "-gt": ">", "-ge": ">="}
_MAX_TOKENS = 1_000_000  # functions that call each other could take for ever


@dataclass(frozen=True)
class Command:
    line: int
    words: list[str]  # expanded, with any assignments in front


def read_commands(text: str, environment: Mapping[str, str]) -> list[Command]:
    try:
        reader = _Reader(text.replace("\r\n", "\n").replace("\r", "\n"), environment)
        reader.block(True, "")
    except RecursionError:
        raise InputError("the script nests too deeply.") from None
    return reader.commands


def _tokens(text: str) -> Iterator[tuple[str, int]]:
    """Words as typed and operators, with their lines. Redirections are dropped."""
    at, line, redirection, documents = 0, 1, "", list[str]()
    while (start := next(_BLANK.finditer(text, at)).end()) < len(text):
        line += text.count("\n", at, start)
        if text.startswith(("((", "<(", ">("), start):
            at = piece_end(text, text.index("(", start))
        elif operator := _OPERATOR.match(text, start):
            at = operator.end()
        else:
            at = start
            while at < len(text) and text[at] not in " \t\xa0\n;&|()<>":
                at = piece_end(text, at)
        token = text[start:at]
        if redirection:
            documents += [token.strip("'\"\\")] * (redirection in ("<<", "<<-"))
            redirection = ""
        elif re.fullmatch(r"[\d&]?[<>]+[&-]?", token):
            redirection = token
        else:
            yield re.sub(r"(?<!\\)(\\\n)+\Z", "", token), line
        while token == "\n" and documents:
            end = re.compile(rf"^\t*{re.escape(documents.pop(0))}$|\Z", re.M)
            at = next(end.finditer(text, at)).end()
        line += text.count("\n", start, at)
    yield "", line


def _not(a: Truth) -> Truth:
    return None if a is None else not a


def _and(a: Truth, b: Truth) -> Truth:
    return False if False in (a, b) else a and b


class _Reader:
    """Each method reads one construct. `live` says whether the script gets there."""

    def __init__(self, text: str, environment: Mapping[str, str]) -> None:
        self.tokens, self.environment, self.at, self.taken = list(_tokens(text)), environment, 0, 0
        known = {"HOME": str(Path.home()), "PWD": str(Path.cwd()), **environment, "#": "0"}
        self.variables = Variables({name: [value] for name, value in known.items()})
        self.functions: dict[str, int] = {}
        self.commands: list[Command] = []

    def peek(self, ahead: int = 0) -> str:
        return self.tokens[min(self.at + ahead, len(self.tokens) - 1)][0]

    def take(self, *wanted: str) -> str:
        token, line = self.tokens[self.at]
        if not token or (wanted and token not in wanted):
            found = repr(token) if token else "the end of the file"
            raise InputError(f"line {line}: expected {' or '.join(wanted) or 'more'}, not {found}.")
        if self.taken > _MAX_TOKENS:
            raise InputError("the script's functions call each other too often.")
        self.at, self.taken = self.at + 1, self.taken + 1
        return token

    def until(self, *ends: str) -> list[str]:
        """The words before one of `ends`, which is taken too."""
        words = []
        while self.peek() not in (*ends, ""):
            words.append(self.take())
        self.take(*ends)
        return [word for word in words if word != "\n"]

    def skip(self, *tokens: str) -> None:
        while self.peek() in tokens:
            self.take()

    def block(self, live: Truth, *ends: str) -> Truth:
        """Returns whether the last command succeeds."""
        status: Truth = True
        self.skip("\n", ";", "&")
        while self.peek() not in (*ends, ""):
            status = self.command(live)
            while self.peek() in ("&&", "||", "|", "|&"):
                operator = self.take()
                self.skip("\n")
                if operator == "&&":
                    status = _and(status, self.command(_and(live, status)))
                elif operator == "||":
                    status = _not(_and(_not(status), _not(self.command(_and(live, _not(status))))))
                else:
                    status = self.command(live)
            self.skip("\n", ";", "&")
        return status

    def command(self, live: Truth) -> Truth:
        first = self.peek()
        if first == "!":
            self.take()
            return _not(self.command(live))
        if first in ("[", "[["):
            return self.test(self.until("]" * len(first))[1:])
        if first.startswith("(("):
            return self.arithmetic(live, self.take()[2:-2])
        if first == "if":
            self.branches(live)
        elif first == "case":
            self.cases(live)
        elif first in ("for", "while", "until"):
            self.loop(live)
        elif first in ("{", "("):
            self.take()
            self.block(live, closer := "}" if first == "{" else ")")
            self.take(closer)
        elif first == "function" or (self.peek(1) == "(" and "=" not in first):
            self.skip("function")
            name = self.take()
            self.skip("(", ")", "\n")
            self.functions[name] = self.at
            self.command(False)
        else:
            return self.simple(live)
        return None

    def branches(self, live: Truth) -> None:
        while (keyword := self.take("if", "elif", "else", "fi")) != "fi":
            holds: Truth = True
            if keyword != "else":
                holds = self.block(live, "then")
                self.take("then")
            self.block(_and(live, holds), "elif", "else", "fi")
            live = _and(live, _not(holds))

    def cases(self, live: Truth) -> None:
        subject = settled(self.variables.text(self.until("in")[-1]))
        self.skip("\n")
        while self.peek() != "esac":
            patterns = [self.variables.text(word) for word in self.until(")") if word not in "(|"]
            holds = None if subject is None else any(fnmatchcase(subject, p) for p in patterns)
            self.block(_and(live, holds), ";;", "esac")
            live = _and(live, _not(holds))
            self.skip(";;", "\n")
        self.take()

    def loop(self, live: Truth) -> None:
        """What a loop assigns depends on its turn, so it counts as unknown."""
        keyword, holds = self.take(), None
        if keyword == "for":
            self.assign(_and(live, None), self.peek(), [""])
            self.until("do")
        else:
            holds = self.block(live, "do")
            self.take("do")
        self.block(False if holds is (keyword == "until") else _and(live, None), "done")
        self.take("done")

    def simple(self, live: Truth) -> Truth:
        line, words, assigning = self.tokens[self.at][1], list[str](), True
        if self.peek() in _ENDS:
            self.take("a command")
        while self.peek() not in _ENDS:
            word = self.take()
            if assigning and (match := _ASSIGNMENT.fullmatch(word)):
                name, append, value = match.groups()
                before = self.variables.get(name, []) if append else []
                if not value and self.peek() == "(":
                    items = [f for w in self.until(")")[1:] for f in self.variables.fields(w)]
                    self.assign(live, name, before + items, array=True)
                elif live is not False:
                    value = "".join(before[:1]) + self.variables.text(value)
                    self.assign(live, name, [value])
                    words.append(f"{name}={value}")
            elif live is not False:
                assigning &= word in _DECLARERS or word.startswith("-")
                words += self.variables.fields(word)
        if not words:
            return True
        self.commands.append(Command(line, words))
        if words[0] in self.functions:
            back, self.at = self.at, self.functions[words[0]]
            self.command(live)
            self.at = back
        elif words[0] in ("unset", "read"):
            for name in words[1:]:
                self.assign(live if words[0] == "unset" else None, name, [gap(UNSET, name)])
        return True if assigning else {"true": True, "false": False, "cd": True}.get(words[0])

    def assign(self, live: Truth, name: str, items: list[str], array: bool = False) -> None:
        """The environment stands in for what the script would work out, or be given."""
        if live is False:
            return
        opaque = not array and any(not found.isidentifier() for found in gaps(items[0]))
        if live is None or opaque:
            kind = UNSET if live and settled(items[0]) == "" else COMPUTED
            items = [self.environment.get(name, gap(kind, name))]
        self.variables[name] = items

    def arithmetic(self, live: Truth, source: str) -> Truth:
        for name in re.findall(r"([A-Za-z_]\w*) *(?:[-+*/%]?=(?!=)|\+\+|--)", source):
            self.assign(_and(live, None), name, [""])
        value = settled(self.variables.arithmetic(source))
        return None if value is None else value != "0"

    def test(self, words: list[str]) -> Truth:
        match [settled(self.variables.text(word)) for word in words]:
            case ["!", _, *_]:
                return _not(self.test(words[1:]))
            case [str(text)] | ["-n", str(text)]:
                return bool(text)
            case ["-z", str(text)]:
                return not text
            case [str(a), "=" | "==" | "!=" as sign, str(b)] if "*" not in b:
                return (a == b) != (sign == "!=")
            case [str(a), str(sign), str(b)] if sign in _COMPARISONS:
                return self.arithmetic(False, f"{a} {_COMPARISONS[sign]} {b}")
        return None
