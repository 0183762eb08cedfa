"""Finding the final answer in a response. Each function returns None where there is none."""

import re

from megarl.rewards.thinking import after_thinking

_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z]) *")
_HASHES = re.compile(r"#### *(?:\\?\$)?(-?(?:\d[\d,]*(?:\.\d+|/\d+)?|\.\d+))")
_LABEL = re.compile(r"(?i:\banswer\**\s*:|\banswer is\b:?)|^ *(?:A:|####)", re.MULTILINE)
_ANSWER = re.compile(r"answer\**\s*:[\s*]*([^\n]+)", re.IGNORECASE)
_TAGGED = re.compile(r"<answer>(.*)</answer>\s*", re.DOTALL)
_END = 300  # verl reads only this many closing characters


def boxed(response: str) -> str | None:
    """What the last box holds. A box that never closes is no answer."""
    boxes = list(_BOX.finditer(response))
    rest = response[boxes[-1].end() :] if boxes else ""
    if not rest.startswith("{"):
        bare = re.match(r"([^$\n]+)\$", rest)  # MATH has `$\boxed 5$`
        return bare[1] if bare else None
    depth = 0
    for brace in re.finditer(r"\\.|[{}]", rest):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return rest[1 : brace.start()].strip() or None
    return None


def after_hashes(response: str) -> str | None:
    """The last `#### number` near the end. Unlike verl's, 3/4 is not 3."""
    found = _HASHES.findall(response[-_END:])
    return found[-1].replace(",", "") if found else None


def dapo(response: str) -> str | None:
    """The last `Answer: ...` near the end, or else a box there."""
    found = _ANSWER.findall(response[-_END:])
    stated = found and (boxed(found[-1]) or _tidy(found[-1]))
    return stated or boxed(response[-_END:])


def deepscaler(response: str) -> str | None:
    """Thinking must end. Its opening tag may have come from the chat template."""
    parts = response.split("</think>", 2)
    return boxed(parts[1]) if len(parts) > 1 else None


def boxed_after_thinking(response: str) -> str | None:
    return boxed(after_thinking(response))


def lenient(response: str) -> str | None:
    text = after_thinking(response)
    tagged = _TAGGED.fullmatch(text, max(text.rfind("<answer>"), 0))
    text = tagged[1] if tagged else text
    found = boxed(text) or _closing_line(text) or after_hashes(text)
    return found or (_tidy(text) if tagged else None)


def _closing_line(text: str) -> str | None:
    end = text.rstrip()[-_END:]
    labels = list(_LABEL.finditer(end))
    stated = end[labels[-1].end() :].strip("* \n") if labels else ""
    return None if "\n" in stated else _tidy(stated)


def _tidy(stated: str) -> str | None:
    """An answer without the prose's punctuation."""
    text = stated.replace("**", "").removesuffix(" I hope it is correct.").strip().rstrip(".")
    return text if re.search(r"\w", text) else None
