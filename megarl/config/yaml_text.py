"""YAML as people mean it: `010` is ten, `1e-6` is a number, and `1:30` and dates are text."""

import re
from collections.abc import Collection
from typing import Any

import yaml

_INT = "tag:yaml.org,2002:int"
_FLOAT = "tag:yaml.org,2002:float"
_STR = "tag:yaml.org,2002:str"
_BOOL = "tag:yaml.org,2002:bool"
_NEVER_GUESSED = ("tag:yaml.org,2002:timestamp", "tag:yaml.org,2002:value")
_DECIMAL = re.compile(r"[-+]?[0-9][0-9_]*")
_EXPONENT = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)[eE][-+]?[0-9]+")
# Between double quotes, these LaTeX commands begin with an escape for a control character.
_EATEN_COMMAND = re.compile(
    r"(?<!\\)(?:\\\\)*(\\(?:[abefv][a-z]+|times|theta|text[a-z]*(?=\{)|right[a-z]*))"
)
_NO_BREAK_SPACE = re.compile("(^|:)\xa0")  # as an indent, or after a key
_SURROGATE = re.compile("[\ud800-\udfff]")


def load_yaml(text: str | bytes, text_keys: Collection[str], prefix: str = "") -> Any:
    """The value of `text`, which stands under the dotted key `prefix`.

    What `text_keys` hold stays as typed, even `007` or `no`.
    """
    loader = _Loader(text)
    try:
        node = loader.get_single_node()
        if node is None:
            return None
        return loader.construct_document(_keep_text(node, prefix, text_keys))
    finally:
        loader.dispose()


def dump_yaml(values: dict[str, Any]) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def _keep_text(node: yaml.Node, key: str, text_keys: Collection[str]) -> yaml.Node:
    """A copy of `node`, since an alias may use the same one as a number."""
    if key in text_keys:
        if isinstance(node, yaml.SequenceNode):
            return yaml.SequenceNode(node.tag, [_as_text(item) for item in node.value])
        return _as_text(node)
    prefix = f"{key}." if key else ""
    if isinstance(node, yaml.MappingNode) and any(k.startswith(prefix) for k in text_keys):
        pairs = [
            (name, _keep_text(value, f"{prefix}{name.value}", text_keys))
            for name, value in node.value
        ]
        return yaml.MappingNode(node.tag, pairs, node.start_mark, node.end_mark)
    return node


def _as_text(node: yaml.Node) -> yaml.Node:
    """`null`, `true` and `false` stay what they are: they are hardly meant as names."""
    if node.tag in (_INT, _FLOAT) or _is_yes_or_no(node):
        return yaml.ScalarNode(_STR, node.value, node.start_mark, node.end_mark)
    return node


def _is_yes_or_no(node: yaml.Node) -> bool:
    return node.tag == _BOOL and str(node.value).lower() in ("yes", "no", "on", "off")


def _refusal(problem: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


class _Loader(yaml.SafeLoader):
    """YAML 1.1 without octals, base 60 or dates, in which a repeated key is an error."""

    def resolve(self, kind: type[yaml.Node], value: Any, implicit: Any) -> str:
        tag: str = super().resolve(kind, value, implicit)  # type: ignore[no-untyped-call]
        is_plain = kind is yaml.ScalarNode and implicit[0]
        if not is_plain:
            return tag
        if _DECIMAL.fullmatch(value):
            return _INT
        if _EXPONENT.fullmatch(value):
            return _FLOAT
        if tag in _NEVER_GUESSED or ":" in value:
            return _STR
        return tag

    def construct_yaml_int(self, node: yaml.ScalarNode) -> int:
        if _DECIMAL.fullmatch(node.value):
            return int(node.value.replace("_", ""))
        return super().construct_yaml_int(node)

    def construct_yaml_str(self, node: yaml.ScalarNode) -> str:
        start = node.start_mark
        end = node.end_mark
        if node.style == '"' and start and start.buffer and end:
            eaten = _EATEN_COMMAND.search(start.buffer[start.pointer : end.pointer])
            if eaten:
                raise _refusal(
                    f"between double quotes, {eaten[1]} begins with a control character. "
                    f"Write \\{eaten[1]}, or use single quotes",
                    start,
                )
        if node.style is None and _NO_BREAK_SPACE.search(node.value):
            raise _refusal("there is a no-break space, as from a web page. Type a space", start)
        text = super().construct_yaml_str(node)
        if not _SURROGATE.search(text):
            return text
        try:  # JSON writes an emoji as two escapes, which YAML leaves apart
            return text.encode("utf-16", "surrogatepass").decode("utf-16")
        except UnicodeError:
            raise _refusal("a \\u escape is half a character. Remove it", start) from None

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise _refusal(f"{key.value} is set twice", key.start_mark)
            seen.add(str(key.value))
            if _is_yes_or_no(key):
                key.tag = _STR
        return super().construct_mapping(node, deep)


_Loader.add_constructor(_INT, _Loader.construct_yaml_int)
_Loader.add_constructor(_STR, _Loader.construct_yaml_str)


class _Dumper(yaml.SafeDumper):
    """Quotes the text that either `_Loader` or plain YAML 1.1 would read as something else."""

    # A control character is written by its number, so that it never looks like LaTeX.
    ESCAPE_REPLACEMENTS = {"\n": "n", '"': '"', "\\": "\\"}  # type: ignore[misc]  # noqa: RUF012

    def resolve(self, kind: type[yaml.Node], value: Any, implicit: Any) -> str:
        tag: str = super().resolve(kind, value, implicit)  # type: ignore[no-untyped-call]
        if kind is yaml.ScalarNode and implicit[0] and tag == _STR:
            if _NO_BREAK_SPACE.search(value):
                return "!"  # any other tag brings quotes
            if _DECIMAL.fullmatch(value):
                return _INT
            if _EXPONENT.fullmatch(value):
                return _FLOAT
        return tag
