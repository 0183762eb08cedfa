"""Shell words: quotes, variables and arithmetic. Nothing is run.

What can't be known stays in the text as a marked gap. It matters only if a setting is made of it.
"""

import ast
import operator
import re
from collections.abc import Callable, Iterator
from typing import Any

from megarl.errors import InputError

UNSET, COMPUTED, _END, _SPLIT = "\ufdd0", "\ufdd1", "\ufdd2", "\ufdd3"  # no text holds these
_GAP = re.compile(f"[{UNSET}{COMPUTED}]([^{_END}]*){_END}")
_SPACES = re.compile(rf"({_GAP.pattern})|\s+")  # those in a gap don't count
_CLOSERS = {"$(": ")", "${": "}", "'": "'", '"': '"', "`": "`", "(": ")"}
_PIECE = re.compile(r"\\.|\$(?:[A-Za-z_]\w*|[\d@*#?$!])|.", re.S)
_PARAMETER = re.compile(r"(\w+|[@*#?$!])(?:\[([@*]|\d+)\])?(.*)", re.S)
_COUNT_FIELDS = re.compile(r"""\$\(echo (\S+) *\| *awk -F *['"]?,['"]? '\{ *print NF *\}' *\)""")
_MAX_CHARACTERS = 1 << 20
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul,
    ast.Div: lambda a, b: int(a / b), ast.Mod: lambda a, b: a - b * int(a / b),
    ast.Pow: lambda a, b: int(float(a) ** b), ast.USub: operator.neg, ast.UAdd: operator.pos,
    ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le,
    ast.Gt: operator.gt, ast.GtE: operator.ge,
}  # fmt: skip


def gap(kind: str, name: str) -> str:
    return f"{kind}{name}{_END}"


def gaps(text: str) -> list[str]:
    """The variables and commands that `text` lacks."""
    return list(dict.fromkeys(_GAP.findall(text)))


def shown(text: str) -> str:
    return _GAP.sub(lambda match: "$" + match[1].removeprefix("$"), text)


def settled(text: str) -> str | None:
    """What the shell would see, to which an unset variable is empty. None if that is unknown."""
    return None if COMPUTED in text else _GAP.sub("", text)


def piece_end(text: str, start: int, quoted: bool = False) -> int:
    """The end of the character, variable, quotation or substitution that begins at `start`."""
    opener = next((o for o in _CLOSERS if text.startswith(o, start)), None)
    if opener is None or (quoted and opener in "'("):
        return next(_PIECE.finditer(text, start)).end()
    at = start + len(opener)
    while not text.startswith(_CLOSERS[opener], at):
        if at >= len(text):
            line = text.count("\n", 0, start) + 1
            raise InputError(f"line {line}: this {opener} is never closed.")
        at = at + 1 if opener == "'" else piece_end(text, at, opener in '"`')
    return at + 1


class Variables(dict[str, list[str]]):
    """The shell's variables. A plain one is an array of one."""

    def text(self, word: str) -> str:
        return self._expand(word, split=False).replace(_SPLIT, " ")

    def fields(self, word: str) -> list[str]:
        return [field for field in self._expand(word, split=True).split(_SPLIT) if field.strip()]

    def arithmetic(self, source: str) -> str:
        text = re.sub(r"(?<![\w$])(?<!\$\{)[A-Za-z_]\w*", r"$\g<0>", source)
        text = self.text(text)
        if missing := gaps(text):
            return "".join(gap(COMPUTED, name) for name in missing)
        try:
            return str(_calculate(ast.parse(" ".join(text.split()), mode="eval").body))
        except (SyntaxError, ValueError, KeyError, ArithmeticError):
            return gap(COMPUTED, f"$(({source}))")

    def _expand(self, word: str, split: bool, quoted: bool = False) -> str:
        text = "".join(self._pieces(word, split, quoted))
        if len(text) > _MAX_CHARACTERS:
            raise InputError(f"{word[:40]} grows to over {_MAX_CHARACTERS} characters.")
        return text

    def _pieces(self, word: str, split: bool, quoted: bool) -> Iterator[str]:
        at = 0
        while at < len(word):
            end = at + 1 if word[at] == "(" else piece_end(word, at, quoted)
            piece, at = word[at:end], end
            if len(piece) == 1:
                yield piece
            elif piece[0] == "\\":
                kept = quoted and piece[1] not in '$`"\\'
                yield "" if piece[1] == "\n" else piece if kept else piece[1]
            elif piece[0] == "'":
                yield piece[1:-1]
            elif piece[0] == '"':
                yield self._expand(piece[1:-1], split=False, quoted=True)
            else:
                value = self._substitute(piece, quoted)
                yield _SPACES.sub(lambda match: match[1] or _SPLIT, value) if split else value

    def _substitute(self, piece: str, quoted: bool) -> str:
        if piece.startswith("$((") and piece.endswith("))"):
            return self.arithmetic(piece[3:-2])
        if piece in ("$(pwd)", "`pwd`"):
            return self.text("$PWD")
        # The usual way to count CUDA_VISIBLE_DEVICES.
        if (match := _COUNT_FIELDS.fullmatch(piece)) and (listed := settled(self.text(match[1]))):
            return str(listed.count(",") + 1)
        match = _PARAMETER.fullmatch(piece[2:-1] if piece[1] == "{" else piece[1:])
        if piece[0] == "`" or not match:
            return gap(COMPUTED, piece)
        name, index, rest = match.groups()
        if name in "@*":
            return ""
        items = self.get(name, [])
        if index not in ("@", "*"):
            items = items[int(index or 0) :][:1]
        value = _SPLIT.join(items) if name in self else gap(UNSET, name)
        if not rest or re.match(r":?\?", rest):
            return value
        if not (match := re.fullmatch(r"(:?)([-=+])(.*)", rest, re.S)):
            return gap(COMPUTED, piece)
        colon, sign, other = match.groups()
        present = settled(value) != "" if colon else name in self
        if present != (sign == "+"):
            return value if present else ""
        value = self._expand(other, split=False, quoted=quoted)
        if sign == "=":
            self[name] = [value]
        return value


def _calculate(node: ast.expr) -> int:
    match node:
        case ast.Constant(int(number)):
            return number
        case ast.UnaryOp(op, operand):
            return int(_OPERATORS[type(op)](_calculate(operand)))
        case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]):
            return int(_OPERATORS[type(sign)](_calculate(left), _calculate(right)))
    raise ValueError
