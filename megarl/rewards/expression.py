"""Reading one expression in normal form into sympy.

math-verify's parser reads the operators, but never sees a number or a name. It would add the two
numbers of `2(3)`, ignore case, primes and bases, and round decimals. So each goes in as a
placeholder, and gets its exact value afterwards. Answers of one shape then share one parse.
"""

import functools
import logging
import re
from typing import Any

import math_verify
import sympy

from megarl.rewards.brackets import group_end, is_group, split
from megarl.rewards.notation import FUNCTIONS, spelling
from megarl.rewards.words import has_words

# Its own time limit is an alarm, which can't stop a call into C and reports a plain "wrong".
# The pool sets the limit instead, and so we hide its warning that there is none.
logging.getLogger("math_verify").setLevel(logging.ERROR)
_LATEX = math_verify.LatexExtractionConfig(
    boxed_match_priority=0,
    normalization_config=math_verify.LatexNormalizationConfig(basic_latex=False),
)
_TRIGONOMETRY = re.compile(r"\\(?:sin|cos|tan|cot|sec|csc)(?![a-z])")
_TOKEN = re.compile(
    r"(?P<number>\d+(?:\.\d+)?|\.\d+)"
    rf"|(?P<operator>\\(?:frac|binom|sqrt|cdot|[lr]floor|[lr]ceil|sum|prod|max|min|mod|{FUNCTIONS})"
    r"(?![a-zA-Z])|[-+/^_!|=,(){}\[\] ])"
    r"|(?P<name>\\(?:overline|vec|hat|tilde|dot|mathbb|mathcal)\{[^{}]*\}|\\[a-zA-Z]+|`?[a-zA-Z])"
    r"|(?P<sign>[°%])"
)
_LETTER_COMMAND = re.compile(
    r"(?i)\\(?:alpha|beta|gamma|delta|epsilon|zeta|eta|theta|iota|kappa|lambda|mu|nu|xi|pi|rho"
    r"|sigma|tau|upsilon|phi|chi|psi|omega|ell|hbar|infty|\w+\{.*\})"
)
_CONSTANTS = {"e": sympy.E, "i": sympy.I, r"\pi": sympy.pi, r"\infty": sympy.oo}


class UnreadableError(Exception):
    """The text is no expression that can be evaluated."""


@functools.lru_cache(maxsize=1024)
def read_expression(text: str) -> Any:
    if has_words(text) and not text.isalpha():
        raise UnreadableError(text)
    if not is_group(f"({text})"):  # the parser takes seconds to refuse unclosed brackets
        raise UnreadableError(text)
    try:
        shape, values = _with_placeholders(text)
        expression = _evaluate(_parse(shape), values).doit()
    except (ArithmeticError, AttributeError, RecursionError, TypeError, ValueError) as error:
        raise UnreadableError(text) from error
    if expression.has(sympy.nan, sympy.zoo):
        raise UnreadableError(text)
    return expression


def _with_placeholders(text: str) -> tuple[str, dict[str, Any]]:
    if re.search(r"\d[ .]+\d*\.\d|\d +\d", re.sub(r"\d\.(?=\d)", "0", text)):
        raise UnreadableError(text)  # two numbers with nothing between them
    if re.search(r"\^\{[^{}]*\} ?\^", text):
        raise UnreadableError(text)  # the parser would take 2^3^2 from the left
    text = re.sub(r"\\(sin|cos|tan|cot|sec|csc)\^\{-1\}", r"\\arc\1", text)
    degree = sympy.pi / 180 if _TRIGONOMETRY.search(text) else sympy.S.One
    shape = ""
    values: dict[str, Any] = {}
    position = 0
    while position < len(text):
        token = _TOKEN.match(text, position)
        if not token:
            raise UnreadableError(text)
        position = token.end()
        if token["operator"]:
            shape += token[0]
            continue
        if token["number"]:
            value = sympy.Rational(token[0])
        elif token["sign"]:
            value = degree if token[0] == "°" else sympy.Rational(1, 100)
        else:
            value, position = _read_name(text, token)
        placeholder = f"v{len(values)}"
        values[placeholder] = value
        shape += rf"\variable{{{placeholder}}}"
    return shape, values


def _read_name(text: str, token: re.Match[str]) -> tuple[Any, int]:
    """A constant, a variable with its subscript and primes, or a call. Also where it ends."""
    if token[0].startswith("\\") and not _LETTER_COMMAND.fullmatch(token[0]):
        raise UnreadableError(text)
    end = token.end()
    while text.startswith(("'", "_{"), end):
        end = end + 1 if text[end] == "'" else group_end(text, end + 1) or len(text)
    if token[0] in "fgh" and text.startswith("^{-1}(", end):  # an inverse function
        end += len("^{-1}")
    name = spelling(text[token.start() : end])
    if name in _CONSTANTS:
        return _CONSTANTS[name], end
    closing = group_end(text, end) if text.startswith("(", end) else None
    if closing:
        inside = text[end + 1 : closing - 1]
        # x(x+1) is a product, and f(x+1), y'(x+1), P(2) and g(x,y) are calls.
        is_function = name == "f" or name.endswith(("'", "^{-1}"))
        if is_function or re.fullmatch(r"-?\w|\d+|.*,.*", inside.strip()):
            arguments = [read_expression(argument) for argument in split(inside, ",")]
            return sympy.Function(name)(*arguments), closing
    return sympy.Symbol(name, real=True), end


@functools.lru_cache(maxsize=1024)
def _parse(shape: str) -> Any:
    found = math_verify.parse(
        rf"\boxed{{{shape}}}", [_LATEX], extraction_mode="first_match", parsing_timeout=None
    )
    if not (found and isinstance(found[0], sympy.Expr)):
        raise UnreadableError(shape)
    # The parser may stop early, or drop a subscript, with no error.
    if len(found[0].atoms(sympy.Symbol)) != shape.count(r"\variable"):
        raise UnreadableError(shape)
    return found[0]


def _evaluate(node: Any, values: dict[str, Any]) -> Any:
    if node.is_Symbol:
        return values.get(node.name, node)
    if not node.args:
        return node
    arguments = [_evaluate(argument, values) for argument in node.args]
    if node.is_Pow:
        base, exponent = arguments
        if base.is_number and base.is_negative and exponent.is_Rational and exponent.q % 2:
            return sympy.S.NegativeOne**exponent.p * (-base) ** exponent  # the real root
    return node.func(*arguments)
