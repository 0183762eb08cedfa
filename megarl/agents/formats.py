"""The five ways in which models write tool calls, and reading a turn's text as a message."""

import re
from typing import Any, NamedTuple

from megarl.config.agents import ToolFormat
from megarl.data.row import Tools

THINK = "<think>"
END_THINK = "</think>"
_NAME = re.compile(r"[\w.-]+")
_LLAMA_CALL = re.compile(r'\s*(<\|python_tag\|>)?\s*(?=\{\s*"(name|type"\s*:\s*"function)")')

# What a chat template's source holds if it writes that format. The first match wins.
_SIGNS: dict[ToolFormat, tuple[str, ...]] = {
    "harmony": ("<|channel|>", "<|call|>"),
    "glm": ("<tool_call>", "<arg_key>"),
    "qwen3_coder": ("<tool_call>", "<parameter="),
    "hermes": ("<tool_call>",),
    "llama3_json": ("ipython", '"parameters": '),
}

# The fields of transformers' response templates.
_TEXT = {"content_args": {"strip": False}, "repeats": True, "join": ""}
_JSON = {"content": "json", "content_args": {"allow_non_json": True}, "repeats": True}
_NAMED = {"transform": {"function": {"name": "{name}", "arguments": "{content}"}}}
_XML = {"close": "</tool_call>", "content": "xml-inline", "repeats": True, **_NAMED}
_FIELDS: dict[ToolFormat, dict[str, Any]] = {
    "hermes": {
        "content": _TEXT,
        "calls": {"open": "<tool_call>", "close": "</tool_call>", **_JSON},
    },
    "qwen3_coder": {
        "content": _TEXT,
        "calls": {
            "open_pattern": r"<tool_call>\s*(?:<function=)?(?P<name>[^<>\n]*)",
            "content_args": {
                "tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"
            },
            **_XML,
        },
    },
    "glm": {
        "content": _TEXT,
        "calls": {
            "open_pattern": r"<tool_call>\s*(?P<name>[^<\n]*)",
            "content_args": {
                "tag_pattern": r"<arg_key>(?P<key>[^<]*)</arg_key>\s*"
                r"<arg_value>(?P<value>.*?)</arg_value>"
            },
            **_XML,
        },
    },
    "llama3_json": {"calls": _JSON},
    "harmony": {
        "thinking": {"open": "<|channel|>analysis<|message|>", "close": "<|end|>", **_TEXT},
        "content": {
            "open_pattern": r"<\|channel\|>(?:final|commentary)[^<=]*(?:<\|constrain\|>\w*)?"
            r"<\|message\|>",
            "close": "<|end|>",
            **_TEXT,
        },
        "calls": {
            # The recipient stands before or after the channel.
            "open_pattern": r"to=(?:functions\.)?(?P<name>[^\s<]+).{0,80}?<\|message\|>",
            "close": ["<|call|>", "<|end|>"],
            **_JSON,
            **_NAMED,
        },
    },
}


class Call(NamedTuple):
    """A tool call as the model wrote it."""

    name: str  # empty if it can't be read
    arguments: dict[str, Any] | None  # None if they are no object

    @property
    def malformed(self) -> bool:
        return not self.name or self.arguments is None


class Parsed(NamedTuple):
    """The parts of a turn."""

    thinking: str
    content: str
    calls: list[Call]


def detect(template_source: str) -> ToolFormat | None:
    """The format in which a chat template writes calls, if it is one of the five."""
    for name, signs in _SIGNS.items():
        if all(sign in template_source for sign in signs):
            return name
    return None


def parse(text: str, tool_format: ToolFormat | None, tools: Tools | None) -> Parsed:
    """A turn's parts. It has calls only if it was offered `tools`, and none inside its thinking."""
    if tool_format == "harmony":
        found = _find(text, tool_format, None)
        calls = _calls(found)[:1] if tools else []
        content = found.get("content", "" if "thinking" in found or calls else text)
        return Parsed(found.get("thinking", ""), content, calls)
    thinking, content = _split_thinking(text)
    if not tools or tool_format is None:
        return Parsed(thinking, content, [])
    body = content
    if tool_format == "llama3_json":
        start = _LLAMA_CALL.match(content)
        if start is None:
            return Parsed(thinking, content, [])
        body = content[start.end() :]
    # Values in XML have no types, so they are cast by the tools' schemas.
    found = _find(body, tool_format, tools if tool_format in ("qwen3_coder", "glm") else None)
    calls = _calls(found)
    return Parsed(thinking, found.get("content", "").strip() if calls else content, calls)


def _split_thinking(text: str) -> tuple[str, str]:
    if not text.lstrip().startswith(THINK):
        return "", text
    thinking, _, rest = text.lstrip().removeprefix(THINK).partition(END_THINK)
    return thinking.strip(), rest.lstrip()


def _find(text: str, tool_format: ToolFormat, tools: Tools | None) -> dict[str, Any]:
    from transformers.utils.chat_parsing import parse_response

    template = {"start_anchor": "unused, with an empty prefix", "fields": _FIELDS[tool_format]}
    try:
        return parse_response(text, template, prefix="", tools=tools)
    except (ValueError, RecursionError, OverflowError):  # JSON that Python can't hold
        return {"calls": [None]}


def _calls(found: dict[str, Any]) -> list[Call]:
    return [_call(entry) for entry in found.get("calls", [])]


def _call(entry: Any) -> Call:
    if isinstance(entry, dict) and isinstance(entry.get("function"), dict):
        entry = entry["function"]
    if not isinstance(entry, dict) or not isinstance(entry.get("name"), str):
        return Call("", None)
    name = entry["name"].strip()
    arguments = entry.get("arguments", entry.get("parameters", {}))
    if not _NAME.fullmatch(name):
        return Call("", None)
    return Call(name, arguments if isinstance(arguments, dict) else None)
