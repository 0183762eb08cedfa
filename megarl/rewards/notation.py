r"""One spelling for the many ways to write an answer, in LaTeX, Unicode, Markdown or plain text.

In the normal form, styling is gone, every argument has braces, relations and set operators are one
character each, as are "and" and "or". A word that was written as text starts with `TEXT`, which
keeps the unit in `4\text{t}` apart from the variable in `4t`.
"""

import re
import unicodedata
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction

from megarl.rewards.brackets import group_end, is_group

TEXT = "`"
FUNCTIONS = "(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|ln|log|exp"
SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "lakh": 10**5, "crore": 10**7}
SCALES |= {"million": 10**6, "billion": 10**9, "trillion": 10**12, "quadrillion": 10**15}

_Rewrites = tuple[tuple[str, str | Callable[[re.Match[str]], str]], ...]

_CHARACTERS = {
    "−–—‐‑": "-",
    "×✕·⋅∙•∗": r"\cdot ",
    "÷⁄∕": "/",
    "∶": ":",
    "⩽≦": "≤",
    "⩾≧": "≥",
    "º˚": "°",
    "′’": "'",
    "″": "''",
    "、": ",",
    "。": ".",
    "∣": "|",
    "∅Ø⌀": r"\{\}",
    "∞": r"\infty ",
    "√": r"\sqrt ",
    "∛": r"\sqrt[3]",
    "∜": r"\sqrt[4]",
    "⌊": r"\lfloor ",
    "⌋": r"\rfloor ",
    "⌈": r"\lceil ",
    "⌉": r"\rceil ",
    "⟨": "(",
    "⟩": ")",
    "ℝ": r"\mathbb{R}",
    "ℤ": r"\mathbb{Z}",
    "ℕ": r"\mathbb{N}",
    "ℚ": r"\mathbb{Q}",
    "ℂ": r"\mathbb{C}",
    "`\u200b\u200c\u200d\u2060\ufeff": "",
}
_TRANSLATION = {ord(old): new for olds, new in _CHARACTERS.items() for old in olds}
_SYNONYMS = {
    "displaystyle textstyle scriptstyle limits left right middle bf rm it sf tt boldmath": "",
    "big Big bigg Bigg bigl Bigl biggl Biggl bigr Bigr biggr Biggr": "",
    "tiny small normalsize large Large LARGE huge Huge": "",
    "space thinspace medspace thickspace enspace": " ",
    "qquad": r"\quad",
    "dfrac tfrac cfrac nicefrac sfrac": r"\frac",
    "dbinom tbinom": r"\binom",
    "times ast": r"\cdot",
    "div": "/",
    "colon": ":",
    "lt": "<",
    "gt": ">",
    "le leq leqslant leqq": "≤",
    "ge geq geqslant geqq": "≥",
    "ne neq": "≠",
    "approx": "≈",
    "in": "∈",
    "notin": "∉",
    "cup bigcup": "∪",
    "cap bigcap": "∩",
    "setminus backslash smallsetminus": "∖",
    "land wedge": "∧",
    "lor vee": "∨",
    "pm": "±",
    "mp": "∓",
    "degree textdegree": "°",
    "prime": "'",
    "mid vert lvert rvert": "|",
    "langle": "(",
    "rangle": ")",
    "lbrack": "[",
    "rbrack": "]",
    "lbrace": r"\{",
    "rbrace": r"\}",
    "emptyset varnothing empty O": r"\{\}",
    "ldots dots cdots": "...",
    "bar": r"\overline",
    "overrightarrow": r"\vec",
    "varphi": r"\phi",
    "varepsilon": r"\epsilon",
    "imath": "i",
    "textdollar": r"\$",
    "euro texteuro": "€",
    "pounds textsterling": "£",
    "yen": "¥",
}
_COMMANDS = {old: new for olds, new in _SYNONYMS.items() for old in olds.split()}
_WRAPPER = re.compile(
    r"\\(?:(?P<text>text(?:rm|bf|it|sf|sc|sl|tt|normal|up)?|mathrm|[mh]box|operatorname|emph)"
    r"|(?P<hidden>[hv]?phantom|vspace\*?)"
    r"|math(?:bf|it|sf|tt|normal)|boldsymbol|bm|pmb|bold|underline|boxed|fbox|ensuremath"
    r"|underbrace|bbox(?:\[[^][]*\])?|math(?:bb|cal|scr|frak)(?=\{[-\d])"
    r"|(?:textcolor|colorbox)(?:\[\w+\])?\{[^{}]*\}) *(?=\{)"
)
_WORD = re.compile(r"\\[a-zA-Z]+|`?([^\W\d_]+)")
_TAKES_ARGUMENTS = re.compile(
    r"\\(?P<two>frac|binom)|\\sqrt *(?:\[[^][]*\])?|\\(?:overline|dot|vec|hat)(?![a-z])|[_^]"
)


def normalize(answer: str) -> str:
    text = answer.translate(_TRANSLATION)
    text = _rewrite(text, _UNICODE)
    text = _rewrite(text, _MARKUP)
    text = _remove_wrappers(text)
    text = _rewrite(text, _WORDS)
    text = _brace_arguments(text)
    text = _rewrite(text, _NUMBERS)
    return text.strip()


def spelling(text: str) -> str:
    """A normal form without the spaces and marks that carry no meaning."""
    return re.sub(r"(?<!\d) | (?!\d)", "", text.replace(TEXT, ""))


def _rewrite(text: str, rewrites: _Rewrites) -> str:
    for pattern, replacement in rewrites:
        text = re.sub(pattern, replacement, text)
    return text


def _plain(characters: str) -> str:
    return unicodedata.normalize("NFKC", characters).replace("−", "-")


def _vulgar_fraction(match: re.Match[str]) -> str:
    top, bottom = _plain(match[0]).split("⁄")
    return rf"\frac{{{top}}}{{{bottom}}}"


def _greek(match: re.Match[str]) -> str:
    name = unicodedata.name(match[0], "").rpartition(" ")[2].replace("LAMDA", "LAMBDA")
    return f"\\{name.title() if match[0].isupper() else name.lower()} "


def _synonym(match: re.Match[str]) -> str:
    synonym = _COMMANDS.get(match[1], match[0])
    # Dropping a command must not join the one before it to a letter after it.
    follows_command = re.search(r"\\[a-zA-Z]+$", match.string[: match.start()])
    return f" {synonym}" if follows_command else synonym


def _bare_matrix(match: re.Match[str]) -> str:
    return match[1] if is_group(match[1].removeprefix(r"\matrix")) else match[0]


def _environment(match: re.Match[str]) -> str:
    """A matrix as a command, and a system of equations as a list."""
    name = match["name"]
    body = re.sub(r"\\\\\s*$", "", match["body"]).replace("\\\\", " ⏎ ")
    if name in ("matrix", "pmatrix", "bmatrix", "smallmatrix", "array"):
        return rf"\matrix{{{body}}}"
    system = re.sub(r"&\s*=", "=", body)
    if "matrix" in name or "&" in system or "," in system:
        return rf"\{name}{{{body}}}"
    return system.replace("⏎", ",")


def _remove_wrappers(text: str) -> str:
    """Replaces each styling command with its argument, from the inside out."""
    for wrapper in reversed(list(_WRAPPER.finditer(text))):
        end = group_end(text, wrapper.end())
        if end is None:
            continue
        before = text[: wrapper.start()]
        inner = "" if wrapper["hidden"] else text[wrapper.end() + 1 : end - 1]
        if wrapper["text"]:
            inner = _WORD.sub(lambda word: TEXT + word[1] if word[1] else word[0], inner)
        if re.search(r"(?:[_^]|\\sqrt) *$", before):
            inner = f"{{{inner}}}"
        elif re.search(r"\\[a-zA-Z]+$", before):
            inner = f" {inner}"
        if re.search(r"\\[a-zA-Z]+$", inner):
            inner += " "
        text = before + inner + text[end:]
    return text


def _brace_arguments(text: str) -> str:
    r"""Turns `\frac12`, `\sqrt(5)` and `2^-10` into `\frac{1}{2}`, `\sqrt{5}` and `2^{-10}`."""
    for command in reversed(list(_TAKES_ARGUMENTS.finditer(text))):
        rest = text[command.end() :]
        arguments = ""
        if command["two"]:
            arguments, rest = _take_argument(rest, number=r"\d")
        last, rest = _take_argument(rest, number=r"[-+]?\d+(?:\.\d+)?")
        text = text[: command.start()] + command[0].replace(" ", "") + arguments + last + rest
    return text


def _take_argument(text: str, number: str) -> tuple[str, str]:
    """The first argument in braces, and the text after it."""
    text = text.lstrip()
    end = group_end(text, 0)
    if end:
        return f"{{{text[1 : end - 1].strip()}}}", text[end:]
    token = re.match(rf"{number}|-?\\[a-zA-Z]+|-?`?[a-zA-Z]", text)
    if not token:
        return "", text
    end = token.end()
    if token[0].endswith((r"\frac", r"\sqrt")):
        while text.startswith(("{", "["), end) and group_end(text, end):
            end = group_end(text, end) or end
    return f"{{{text[:end]}}}", text[end:]


def _latex(value: Fraction) -> str:
    return rf"\frac{{{value.numerator}}}{{{value.denominator}}}"


def _repeating(match: re.Match[str]) -> str:
    whole, fixed, period = match.groups()
    tail = Fraction(int(period), (10 ** len(period) - 1) * 10 ** len(fixed))
    return _latex(Fraction(f"{whole or 0}.{fixed}0") + tail)


def _trailing_off(match: re.Match[str]) -> str:
    """0.1666... repeats, and 3.14159... is only cut short."""
    whole, digits = match.groups()
    repeats = re.fullmatch(r"(\d*?)(?:(\d)\2{2,}|(\d{2,}?)\3+)", digits)
    if not repeats:
        return f"{whole}.{digits}"
    return rf"{whole}.{repeats[1]}\overline{{{repeats[2] or repeats[3]}}}"


def _mixed_number(match: re.Match[str]) -> str:
    whole, top, bottom = (int(part) for part in match.groups())
    return _latex(whole + Fraction(top, bottom)) if top < bottom else match[0]


def _degrees_and_minutes(match: re.Match[str]) -> str:
    degrees, minutes, seconds = (int(part or 0) for part in match.groups())
    return _latex(degrees + Fraction(minutes, 60) + Fraction(seconds, 3600)) + "°"


def _scaled(match: re.Match[str]) -> str:
    value = Decimal(match[1])
    for word in re.findall("[a-z]+", match[2].lower()):
        value *= SCALES[word]
    return f"{value:f}"


def _thousands(match: re.Match[str]) -> str:
    """Joins the digits of 1,200, but not those of the pair (1,200)."""
    closes_tuple = re.match(r" ?(?:[])]|\\\})", match.string[match.end() :])
    follows_item = match.string[: match.start()].endswith(", ")
    if closes_tuple and not follows_item and ",0" not in match[0]:
        return match[0]
    return match[0].replace(",", "")


_UNICODE: _Rewrites = (
    ("[⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻⁽⁾ⁿⁱˣᵏᵐ]+", lambda match: f"^{{{_plain(match[0])}}}"),
    ("[₀-₎ₐ-ₜᵢ]+", lambda match: f"_{{{_plain(match[0])}}}"),
    ("[¼-¾⅐-⅞]", _vulgar_fraction),
    ("(?:[0-9][\u0304\u0305])+", lambda match: rf"\overline{{{match[0][::2]}}}"),
    ("([0-9])\u0307", r"\\dot{\1}"),
    (r"[^\x00-\x7f]+", lambda match: _plain(match[0])),
    ("[Α-Ωα-ω]", _greek),
)
_MARKUP: _Rewrites = (
    (r"\s+", " "),
    (
        r"\\begin\{(?P<name>[a-zA-Z]+)\*?\}(?:\{[lcr|]+\})?(?P<body>.*?)\\end\{(?P=name)\*?\}",
        _environment,
    ),
    (r"\\\\(?=[a-zA-Z]{2})", r"\\"),  # escaped once too often
    (r"\\\\", ", "),
    (r"\\(?:left|right)\.|\\color(?:\[\w+\])?\{[^{}]*\}", ""),
    (r"\{ ?\\rm\b ?", r"\\text{"),
    (r"\\not ?(?:=|\\in\b)", lambda match: "≠" if "=" in match[0] else "∉"),
    (r"\\mathbb ?(?:\{ ?R ?\}|R)", "ℝ"),
    (r"\\([a-zA-Z]+)", _synonym),
    (r"\\hspace\*?\{[^{}]*\}", r"\\quad "),
    (r"(?:(?<=\d)|(?<=\d\}))(?: *\\quad)+ *(?=-?(?:\d|\\frac|\\sqrt))", ", "),  # two numbers
    (r"\{:\}", ":"),
    (r"\\(?:math(?:bf|it|rm|sf)|boldsymbol|bm|textbf)(?![a-zA-Z]| *\{)", " "),  # with no braces
    (r"(?<=\d),\\! ?(?=\d{3})", ""),
    (r"\\!|\\[][()]", ""),
    (r"\\[,;: ]|\\quad|~|\\$", " "),
    (r"(?<!\\)\$", ""),
    (r"\\%", "%"),
    (r"(?<=[\w)])\*\*(?=[\w(]|-\d)|(?<=[\w)]) \*\* ", "^"),
    (r"\*\*|__|</?(?:b|i|u|em|strong|code)>", ""),
    (r"^ ?([*_\"'“])(.+)(?:\1|”)[. ]*$", r"\2"),
    (r"\*(?!\})", r"\\cdot "),
    (r"\^ ?(?:\{ ?(?:\\circ|°|o) ?\}|\\circ|°)", "°"),
    (r"\^ ?\{ ?('[' ]*)\}|\^ ?(')", lambda match: (match[1] or match[2]).replace(" ", "")),
    (r"\{([^{}]+)\\over(?![a-z])([^{}]+)\}", r"\\frac{\1}{\2}"),
    (r"\{([^{}]+)\\choose(?![a-z])([^{}]+)\}", r"\\binom{\1}{\2}"),
    (r"<=", "≤"),
    (r">=", "≥"),
    (r"(?<![\d)n])!=", "≠"),
    (r"\+/-", "±"),
)
_WORDS: _Rewrites = (
    (r"\s+", " "),
    (r"^ |(?<!\.)\. ?$|[,; ]+$", ""),
    (r"(?i)^(?:`?final )?`?answer ?: ?", ""),
    (r"(?i)\( ?`?or\b([^()]*)\)$", r"∨\1"),
    (r"(?i),? ?(?<![\\a-z])`?or(?![a-z])|`?或者?", "∨"),
    (r"(?i),? ?(?<![\\a-z])`?and(?![a-z])|`?[和且]", "∧"),
    (r"(?i)^(?:`?the )?`?(?:empty|null) `?set$|^`?no (?:`?real )?`?solutions?$", r"\\{\\}"),
    (r"(?i)^`?all `?real(?:s| `?numbers)$", "ℝ"),
    (r"(?<=[])]) ?`?U ?(?=[(\[])", "∪"),
    (r"(?i)(?<![\\a-z])`?(?:infinity|inf)(?![a-z])", r"\\infty "),
    (r"(?i)(?<![\\a-z])`?per ?`?cent(?![a-z])", "%"),
    (r"(?<=\d) ?`?degrees?\b", "°"),
    (r"(?<=\d)\^\{`?(st|nd|rd|th)\}", r"\1"),
    (r"(?<![\\a-zA-Z])`?cbrt", r"\\sqrt[3]"),
    (r"(?<![\\a-zA-Z])`?(sqrt|pi)(?![a-zA-Z])", r"\\\1 "),
    (rf"(?<![\\a-zA-Z])`?({FUNCTIONS})(?= ?[(\d\\_^]| [a-z]\b)", r"\\\1"),
    (r"\\frac ?\{ ?(`[^{}]+)\} ?\{ ?(`[^{}]+)\}", r" \1/\2"),  # a unit
    (r"^[([] ?(\\matrix\{.*\}) ?[])]$", _bare_matrix),
)
_NUMBERS: _Rewrites = (
    (r"\s+", " "),
    (r"(?<=\d)\{,\} ?(?=\d{3}(?!\d))", ""),
    (r"(?<=\d)\{,\}(?=\d)|(?<=\d)\{\.\}", "."),
    (r"(?<![\d.,])[1-9]\d{0,2}(?:,\d{3})+(?!\d|,\S)", _thousands),
    (
        r"(?<![\d.])[1-9]\d{0,2}(?: \d{3})+(?![\d/])",
        lambda match: match[0].replace(" ", ""),
    ),
    (r"^-?[\d.]+(?: -?[\d.]+)+$", lambda match: re.sub(r" (?!-)", ", ", match[0])),
    (r"(?<!\d)(\d*+)\.(\d++) ?\.\.\.", _trailing_off),
    (r"\\dot\{(\d)\}(\d*)\\dot\{(\d)\}", r"\\overline{\1\2\3}"),
    (r"\\dot\{(\d)\}|(?<=\d\.)\((\d+)\)", r"\\overline{\1\2}"),
    (r"(?:\\overline\{\d+\}){2,}", lambda match: match[0].replace(r"}\overline{", "")),
    (r"(?<!\d)(\d*+)\.(\d*+) ?\\overline\{(\d+)\}(?!\d)", _repeating),
    (r"(?<![\d.])(\d+) ?\\frac\{(\d+)\}\{(\d+)\}(?!\^)", _mixed_number),
    (r"(?<![\d./])(\d+) (\d+)/(\d+)(?![\d.^])", _mixed_number),
    (r"(?<![\d.])(\d+)° ?(\d+)'(?: ?(\d+)(?:''|\"))?", _degrees_and_minutes),
    (rf"(?i)(?<![\d.])(\d++(?:\.\d++)?|\.\d++)((?: ?`?(?:{'|'.join(SCALES)})\b)+)", _scaled),
    (r"^(?:`?(?i:option|choice) )?\(?`?([A-Ea-e])\)$", r"`\1"),
    (r"^`?(?i:option|choice) `?([A-E])$", r"`\1"),
)
