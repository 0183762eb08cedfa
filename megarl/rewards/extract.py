"""Finding the final answer in a response. Each function returns None where there is none.

Each takes time in proportion to the response's length, whatever it holds.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from megarl.rewards import thinking
from megarl.rewards.thinking import after_thinking

_BOX_TOKEN = re.compile(
    r"\\(?:boxed|fbox)(?![a-zA-Z])\s*(?:(?P<open>\{)|(?P<bare>[^$\n{}]{1,40})\$)?|\\.|[{}]"
)
_BLANK = re.compile(  # spacing, and the placeholders of a prompt that is being quoted
    r"(?:[\s{}~$.…_<>]|\\[,;:! ]|\\(?:q?quad|[lc]?dots|cdot|text|mathrm)"
    r"|\\(?:phantom|hspace)\{[^{}]{0,20}\}|(?i:your|final|answer|here))*+"
)
_ANSWER_COLON = (
    r"(?i:\banswer[*_}]{0,3} ?[:：]|(?<=_)answer_{0,2} ?:"
    r"|^[#*_ ]{0,9}(?:final )?answer[*_ ]{0,4}$)"
)
_HASHES = r"(?P<hashes>(?<!#)#{4,}+)"
_DAPO_LABEL = re.compile(_ANSWER_COLON, re.MULTILINE)
_GSM8K_LABEL = re.compile(_HASHES)
_ANY_LABEL = re.compile(
    rf"{_ANSWER_COLON}|{_HASHES}|(?i:\b(?:final|correct) answer is\b:?)"
    r"|(?P<casual>(?i:\banswer is\b:?)|^ {0,9}A:)",
    re.MULTILINE,
)
_MENTION = re.compile(  # what comes before a label that only speaks of an answer
    r"(?i)\b(?:(?:check|verif|confirm|expla|justif|test)\w*(?: of)?|about|on|wrong|incorrect)"
    r" (?:(?:the|this|that|our|my) )?(?:final )?$"
)
_DISPLAY = re.compile(r"\$\$(.*?)\$\$|\\\[(.*?)\\\]|```(?:[a-z]*\n)?(.*?)```", re.DOTALL)
_REMARK = re.compile(  # where a line goes on after its answer
    r"(?<!\bsq)(?<!\bRs)(?<!\.)\.(?:[*_$`]|\\\)){0,4} +(?=[A-Z(])|(?<=\*\*)! +"
    r"|[,;]? \(?(?:because|since|as (?:shown|required|expected|desired)|which is)\b"
    r"|</answer>|<\|"
)
_SUBJECT = r"(?:the|there|it) (?:(?!not |or |wrong )[a-z]+ ){0,8}?(?:is|are|equals)"
_BEFORE_ANSWER = re.compile(  # markup, and a lead-in that ends its line
    rf"(?i)(?:[\s*:}}>]|__|\$(?= *+\r?\n\s*+\$\$))*+(?:{_SUBJECT}:? *+\r?\n\s*+)?"
)
_LEAD_IN = re.compile(
    r"(?i)(?:(?:actually|therefore|thus|indeed|exactly|simply|equal to),? )*+"
    rf"(?:{_SUBJECT} (?=[-\d$\\*]))?"
)
_PROSE = re.compile(
    r"[\W_]*+(?:\\?text(?!color)\w*\{)?(?!sqrt|frac|boxed|pi\b|USD|Rs\b|log|sin|cos|tan)"
    r"(?<!\\)(?:[^\W\d_]{3}|[a-zA-Z]{1,2} [a-zA-Z]{2})"
)
_DENIAL = re.compile(r"(?i)\W*+(?:not?|none|nothing|wrong|incorrect|undefined|impossible)\b")
_HEADING = re.compile(r"[ *_]*+\d+(?:\.\d+)*+(?:[.):]| [-–—])?[*_]* +[*_]*[A-Z]")
_NUMBERED = re.compile(r"[ *_]*+\d++[.):][*_]*+ +[*_]*+[^\W\d]")
_RETRACTION = re.compile(  # how a remark opens that takes the answer back, or offers another
    r"(?i)[\s*_(]*+(?:(?:but|wait|actually|hmm+)[,.!]* ){0,3}"
    r"(?:or\b(?!,? (?:equiv|in ))|no[,.!]|nope|oops|correction\b|scratch that|B:"
    r"|(?:that|this)(?: answer)?(?: is|'s| was) (?:wrong|incorrect|not (?:right|correct))"
    r"|(?:maybe|perhaps|possibly|alternatively|actually|wait),? (?:it is |it's )?\$?-?\d"
    r"|(?:wrong|incorrect|-?[\d./]++)[.!]?+ *+$)",
    re.MULTILINE,
)
_SECOND_THOUGHT = re.compile(r"(?i)(?:^|[.!?] )(?:but )?(?:wait|hmm+)\b", re.MULTILINE)
_NUMBER = re.compile(  # a minus after a number or a bracket subtracts, or joins a range
    r"(?:(?<![\w)])-\$?)?(?:\d++(?:,\d{3}(?!\d))*+(?:\.\d++)?|(?<![\w.])\.\d++)(?:/\d++)?"
)
_LONGEST_LINE = 2000  # characters of an answer's line that are searched for its end
_MOST_LABELS = 64  # tried from the end


@dataclass(frozen=True)
class _Found:
    """An answer, and where it ends or its label does."""

    text: str
    position: int
    is_prose: bool = False  # it opens with a word, so it may be a remark
    is_casual: bool = False  # it follows "the answer is" or "A:", as steps on the way also do


def boxed(response: str) -> str | None:
    """What the last box that is not empty holds. A box that never closes is no answer."""
    box = _last_box(response)
    return box.text if box else None


def boxed_after_thinking(response: str) -> str | None:
    return boxed(after_thinking(response))


def after_hashes(response: str) -> str | None:
    """What follows the last `####` that is no Markdown heading."""
    statements = _statements(after_thinking(response), _GSM8K_LABEL)
    return next((found.text for found in statements if not found.is_prose), None) or None


def dapo(response: str) -> str | None:
    """The last `Answer: ...` or box."""
    return _final(after_thinking(response), _DAPO_LABEL)


def deepscaler(response: str) -> str | None:
    """The last box after thinking, which must end. A stray second `</think>` ends the answer."""
    parts = thinking.CLOSING.split(response, maxsplit=1)
    if len(parts) == 1:
        return None
    if thinking.OPENING.search(parts[1]):
        return boxed_after_thinking(response)
    return boxed(thinking.CLOSING.split(parts[1])[0])


def lenient(response: str) -> str | None:
    """The last box, labelled answer or pair of `<answer>` tags."""
    text = after_thinking(response)
    for piece in reversed(text.split("<answer>")[1:]):
        tagged, closing, remark = piece.partition("</answer>")
        if closing and not _BLANK.fullmatch(tagged):
            return _final(remark, _DAPO_LABEL) or _final(tagged, _ANY_LABEL) or _tidy(tagged)
    return _final(text, _ANY_LABEL)


def last_number(response: str) -> str | None:
    """The answer that `lenient` finds, or the last number of a response that marks none."""
    stated = lenient(response)
    if stated and not _PROSE.match(stated) and "=" not in stated:
        return stated
    numbers = _NUMBER.findall(stated or "") or _NUMBER.findall(after_thinking(response))
    return numbers[-1].replace("$", "") if numbers else None


def _last_box(text: str) -> _Found | None:
    """The outermost box that closes last, unless another opens after it and never closes."""
    starts: list[int | None] = []  # for each open brace, where its box's contents start
    last: tuple[int, int] | None = None
    for token in _BOX_TOKEN.finditer(text):
        span = None
        if token["open"] or token[0] == "{":
            starts.append(token.end() if token["open"] else None)
        elif token["bare"] and not _PROSE.match(token["bare"]):  # MATH has `$\boxed 5$`
            span = token.span("bare")
        elif token[0] == "}" and starts:
            start = starts.pop()
            span = None if start is None else (start, token.start())
        if span and not _BLANK.fullmatch(text, *span):
            last = span
    if last is None or any(start is not None and start > last[1] for start in starts):
        return None
    return _Found(text[last[0] : last[1]].strip(), last[1])


def _final(text: str, labels: re.Pattern[str]) -> str | None:
    """The last answer of either kind. Prose counts only where nothing else does."""
    box = _last_box(text)
    prose = None
    for found in _statements(text, labels):
        if box and found.position < box.position:
            break
        if box and found.is_casual:
            continue
        if not found.is_prose or _DENIAL.match(found.text):
            return found.text or None
        if not (box or found.is_casual):
            return found.text
        prose = prose or found.text
    return box.text if box else prose


def _statements(text: str, labels: re.Pattern[str]) -> Iterator[_Found]:
    """The labelled answers, from the last to the first. One that was taken back is empty."""
    end = len(text)
    for label in reversed(list(labels.finditer(text))[-_MOST_LABELS:]):
        if _MENTION.search(text[max(label.start() - 40, 0) : label.start()]):
            continue
        rest = text[label.end() : end]
        is_last = end == len(text)
        end = label.start()
        kinds = label.groupdict()
        if kinds.get("hashes") and _is_heading(rest, is_last, text[: label.start()]):
            continue
        stated, remark = _first_sentence(rest)
        answer = _tidy(stated)
        if answer is None:
            continue
        is_casual = bool(kinds.get("casual"))
        is_prose = _PROSE.match(answer) is not None
        if is_prose and text.endswith(("this ", "that "), 0, label.start()):
            is_casual = True  # as in "Why I trust this answer: it fits"
        if _RETRACTION.match(remark) or (is_casual and _SECOND_THOUGHT.search(remark)):
            yield _Found("", label.end(), is_casual=is_casual)
        else:
            yield _Found(answer, label.end(), is_prose, is_casual)


def _is_heading(rest: str, is_last: bool, before: str) -> bool:
    """Whether what follows `####` is a title, such as `2. Add the tip`."""
    line, _, body = rest.partition("\n")
    line = line[:_LONGEST_LINE].rstrip()
    has_body = bool(body.strip())
    if _NUMBERED.match(line):
        # Only a full sentence, as in `#### 12. That is the total.`, may be a remark.
        is_remark = line.endswith((".", "!")) and is_last and not has_body
        return not is_remark or "####" in before or line.lstrip(" *_").startswith("1.")
    if _HEADING.match(line):
        return has_body or "####" in before
    return _PROSE.match(line) is not None and (has_body or not is_last)


def _first_sentence(rest: str) -> tuple[str, str]:
    """The answer that a label introduces, and the remark after it."""
    rest = _BEFORE_ANSWER.sub("", rest, count=1)
    display = _DISPLAY.match(rest)
    if display:
        contents = "".join(display.groups(""))
        rest = " ".join(contents.split()) + rest[display.end() :]
    line, _, below = rest.partition("\n")
    remark = _REMARK.search(line, 0, _LONGEST_LINE)
    if not remark:
        return line, below
    return line[: remark.start()], f"{line[remark.end() :]}\n{below}"


def _tidy(stated: str) -> str | None:
    """An answer without the prose's punctuation and lead-in."""
    text = stated.strip().removesuffix(" I hope it is correct.")
    if not text.endswith("..."):
        text = text.rstrip(".* ✅✓✔")
    text = text.strip("*_ ")
    if text.count("}") > text.count("{"):  # the label was inside \text{}
        text = text.rstrip("$ ").removesuffix("}")
    lead_in = _LEAD_IN.match(text)
    text = text[lead_in.end() :] if lead_in else text
    is_blank = _BLANK.fullmatch(re.sub(r"\\boxed|\\[][()]|[`:,]", "", text))
    return None if is_blank else text
