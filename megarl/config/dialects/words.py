"""Expands shell words: quotes, variables and arithmetic. Nothing is run.

A value that can't be known stays in the text as a gap: its name between two marker characters.
A gap is an error only if a setting is made of it.
"""

import ast
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from megarl.config.dialects.edits import edited
from megarl.errors import InputError

# The markers are Unicode noncharacters, which no text holds.
UNSET = "\ufdd0"  # starts the gap of a variable that is not set
COMPUTED = "\ufdd1"  # starts the gap of a value that only running the script would give
_END = "\ufdd2"  # ends a gap
_SPLIT = "\ufdd3"  # separates the fields of an expanded word
_GAP = re.compile(f"[{UNSET}{COMPUTED}]([^{_END}]*){_END}")
_SPACES = re.compile(rf"({_GAP.pattern})|\s+")  # those in a gap don't count
_CLOSERS = {"$(": ")", "${": "}", "'": "'", '"': '"', "`": "`", "(": ")"}
_PIECE = re.compile(r"\\.|\$(?:[A-Za-z_]\w*|[\d@*#?$!])|.", re.S)
_PARAMETER = re.compile(r"(\w+|[@*#?$!])(?:\[([@*]|\d+)\])?(.*)", re.S)
_COUNT_FIELDS = re.compile(r"""\$\(echo (\S+) *\| *awk -F *['"]?,['"]? '\{ *print NF *\}' *\)""")
_MAX_CHARACTERS = 1 << 20
_MAX_EDITED = 1 << 12  # characters; an edit takes the square of them
_LOGIC = {"&&": " and ", "||": " or ", "!": " not "}
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    # The shell's division rounds towards zero.
    ast.Div: lambda a, b: int(a / b),
    ast.Mod: lambda a, b: a - b * int(a / b),
    # A float overflows at once, where an integer would fill the memory.
    ast.Pow: lambda a, b: int(float(a) ** b),
    ast.LShift: lambda a, b: int(a * 2.0**b),
    ast.RShift: operator.rshift,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Not: operator.not_,
}


def gap(kind: str, name: str) -> str:
    """The placeholder for an unknown value. `kind` is UNSET or COMPUTED."""
    return f"{kind}{name}{_END}"


def gaps(text: str) -> list[str]:
    """The names of the unknown variables and commands in `text`, each once."""
    return list(dict.fromkeys(_GAP.findall(text)))


def readable(text: str) -> str:
    """`text` for a message, with each gap written as `$name`."""
    return _GAP.sub(lambda match: "$" + match[1].removeprefix("$"), text)


def known_text(text: str) -> str | None:
    """`text` as the shell would see it, with unset variables empty. None if that is unknown."""
    return None if COMPUTED in text else _GAP.sub("", text)


def piece_end(text: str, start: int, quoted: bool = False) -> int:
    """The end of the character, variable, quotation or substitution that begins at `start`."""
    opener = next((opener for opener in _CLOSERS if text.startswith(opener, start)), None)
    if opener is None or (quoted and opener in "'("):
        return next(_PIECE.finditer(text, start)).end()
    position = start + len(opener)
    while not text.startswith(_CLOSERS[opener], position):
        if position >= len(text):
            line = text.count("\n", 0, start) + 1
            raise InputError(f"line {line}: this {opener} is never closed.")
        if opener == "'":  # nothing nests in single quotes
            position += 1
        else:
            position = piece_end(text, position, quoted=opener in '"`')
    return position + 1


class Variables(dict[str, list[str]]):
    """The shell's variables, which expand words. A plain variable is an array of one item."""

    def __init__(
        self, values: Mapping[str, list[str]], output: Callable[[str], str | None]
    ) -> None:
        """`output` gives what some commands print, if that is known."""
        super().__init__(values)
        self.arguments: list[str] = []  # of the function that is being read
        self._output = output

    def text(self, word: str) -> str:
        """Expands a word into one string, as on the right of an assignment."""
        return self._expand(word, split=False).replace(_SPLIT, " ")

    def fields(self, word: str) -> list[str]:
        """Expands a word into arguments, split at the unquoted spaces in its variables."""
        fields = self._expand(word, split=True).split(_SPLIT)
        return [field for field in fields if field.strip()]

    def arithmetic(self, source: str) -> str:
        """The value of `$((source))`, or a gap."""
        with_dollars = re.sub(r"(?<![\w$])(?<!\$\{)[A-Za-z_]\w*", r"$\g<0>", source)
        text = self.text(with_dollars)
        missing = gaps(text)
        if missing:
            return "".join(gap(COMPUTED, name) for name in missing)
        try:
            python = re.sub(r"&&|\|\||!(?!=)", lambda sign: _LOGIC[sign[0]], text)
            python = re.sub(r"\b10#0*(?=\d)", "", python).replace("#", "$")  # base 10, or unknown
            python = re.sub(r"^([^?:]+)\?([^?:]+):([^?:]+)$", r"(\2) if (\1) else (\3)", python)
            expression = ast.parse(" ".join(python.split()), mode="eval").body
            return str(_calculate(expression))
        except (SyntaxError, ValueError, KeyError, ArithmeticError):
            return gap(COMPUTED, f"$(({source}))")

    def _expand(self, word: str, split: bool, quoted: bool = False) -> str:
        text = "".join(self._pieces(word, split, quoted))
        if len(text) > _MAX_CHARACTERS:
            raise InputError(f"{word[:40]} grows to over {_MAX_CHARACTERS} characters.")
        return text

    def _pieces(self, word: str, split: bool, quoted: bool) -> Iterator[str]:
        """The expansion of each character, escape, quotation and substitution of a word."""
        if word.startswith("~/") and not quoted:
            word = '"$HOME"' + word[1:]
        start = 0
        while start < len(word):
            end = start + 1 if word[start] == "(" else piece_end(word, start, quoted)
            piece = word[start:end]
            start = end
            if len(piece) == 1:
                yield piece
            elif piece[0] == "\\":
                yield _unescape(piece, quoted)
            elif piece[0] == "'":
                yield piece[1:-1]
            elif piece[0] == '"':
                yield self._expand(piece[1:-1], split=False, quoted=True)
            else:
                value = self._substitute(piece, quoted)
                yield _split_at_spaces(value) if split else value

    def _substitute(self, piece: str, quoted: bool) -> str:
        """The value of a piece that starts with a dollar sign or a backtick."""
        if piece.startswith("$((") and piece.endswith("))"):
            return self.arithmetic(piece[3:-2])
        counting = _COUNT_FIELDS.fullmatch(piece)  # the usual way to count CUDA_VISIBLE_DEVICES
        if counting:
            listed = known_text(self.text(counting[1]))
            if listed:
                return str(listed.count(",") + 1)
        if piece.startswith(("$(", "`")):
            printed = self._output(piece.removeprefix("$")[1:-1])
            return gap(COMPUTED, piece) if printed is None else printed.rstrip("\n")
        length = re.fullmatch(r"\$\{#(\w+)(\[[@*]\])?\}", piece)
        if length:
            return self._length(length[1], of_array=bool(length[2])) or gap(COMPUTED, piece)
        return self._parameter(piece, quoted)

    def _length(self, name: str, of_array: bool) -> str | None:
        items = [known_text(item) for item in self.get(name, [])]
        if None in items:
            return None
        return str(len(items) if of_array else len(known_text(self._lookup(name, None)) or ""))

    def _parameter(self, piece: str, quoted: bool) -> str:
        """The value of `$name`, `${name[index]}`, `${name:-default}` and their like."""
        parameter = _PARAMETER.fullmatch(piece[2:-1] if piece[1] == "{" else piece[1:])
        if not parameter:
            return gap(COMPUTED, piece)
        name, index, modifier = parameter.groups()
        if name == "!" and modifier:  # the variable that another one names
            inner, rest = re.split(r"(?=\W|$)", modifier, maxsplit=1)
            named = known_text(self._lookup(inner, None)) or ""
            if not named.isidentifier():
                return gap(COMPUTED, piece)
            return self._parameter(f"${{{named}{rest}}}", quoted)
        if name in "@*":
            return (
                gap(COMPUTED, piece) if modifier and self.arguments else _SPLIT.join(self.arguments)
            )
        value = self._lookup(name, index)
        if index == "*" and quoted:
            value = value.replace(_SPLIT, "".join(self.get("IFS", [" "]))[:1])
        if not modifier or re.match(r":?\?", modifier):
            return value

        conditional = re.fullmatch(r"(:?)([-=+])(.*)", modifier, re.S)
        if not conditional:
            return self._edited(value, modifier, piece)
        colon, sign, alternative = conditional.groups()
        is_set = known_text(value) != "" if colon else value != gap(UNSET, name)
        if sign == "+" and not is_set:
            return ""
        if sign != "+" and is_set:
            return value
        value = self._expand(alternative, split=False, quoted=quoted)
        if sign == "=":
            self[name] = [value]
        return value

    def _edited(self, value: str, edit: str, piece: str) -> str:
        if gaps(value):
            return value if known_text(value) == "" else gap(COMPUTED, piece)
        if _SPLIT in value or len(value) > _MAX_EDITED:
            return gap(COMPUTED, piece)
        result = edited(value, edit, lambda word: known_text(self.text(word)))
        return gap(COMPUTED, piece) if result is None else result

    def _lookup(self, name: str, index: str | None) -> str:
        if name == "#":
            return str(len(self.arguments))
        if name.isdecimal() and 0 < int(name) <= len(self.arguments):
            return self.arguments[int(name) - 1]
        if name not in self:
            return gap(UNSET, name)
        items = self[name]
        if index not in ("@", "*"):
            position = int(index or 0)
            items = items[position : position + 1]
        return _SPLIT.join(items)


def _unescape(pair: str, quoted: bool) -> str:
    """What a backslash and the character after it stand for."""
    character = pair[1]
    if character == "\n":
        return ""
    if quoted and character not in '$`"\\':
        return pair
    return character


def _split_at_spaces(value: str) -> str:
    """Turns the spaces outside gaps into field separators."""
    return _SPACES.sub(lambda match: match[1] or _SPLIT, value)


def _calculate(node: ast.expr) -> int:
    """The value of an integer expression."""
    match node:
        case ast.Constant(int(number)):
            return number
        case ast.UnaryOp(op, operand):
            return int(_OPERATORS[type(op)](_calculate(operand)))
        case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]):
            return int(_OPERATORS[type(sign)](_calculate(left), _calculate(right)))
        case ast.IfExp(condition, first, second):
            return _calculate(first if _calculate(condition) else second)
        case ast.BoolOp(sign, operands):
            combine = all if isinstance(sign, ast.And) else any
            return int(combine(map(_calculate, operands)))
    raise ValueError
