"""LeetCode's linked lists and trees, and the plain lists that stand for them in test cases."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class ListNode:
    """A node of a linked list."""

    def __init__(self, val: Any = 0, next: ListNode | None = None) -> None:
        self.val = val
        self.next = next


class TreeNode:
    """A node of a binary tree."""

    def __init__(
        self, val: Any = 0, left: TreeNode | None = None, right: TreeNode | None = None
    ) -> None:
        self.val = val
        self.left = left
        self.right = right


def call_with_nodes(function: Any, arguments: list[Any]) -> Any:
    """Calls `function`, with nodes for the lists whose parameters are annotated as nodes."""
    annotations = getattr(function, "__annotations__", {})
    hints = {name: str(annotation) for name, annotation in annotations.items()}
    if not any(map(_names_a_node, hints.values())):
        return function(*arguments)

    import inspect  # slow, and seldom needed

    bound = inspect.signature(function).bind(*arguments)
    for name, value in bound.arguments.items():
        bound.arguments[name] = _as_nodes(value, hints.get(name, ""))
    result = function(*bound.args)
    if result is None and _names_a_node(hints.get("return", "")):
        return []
    return result


def _names_a_node(hint: str) -> bool:
    return "ListNode" in hint or "TreeNode" in hint


def _as_nodes(value: Any, hint: str) -> Any:
    if not (isinstance(value, list) and _names_a_node(hint)):
        return value
    if "list[" in hint.lower():
        item_hint = hint[hint.lower().index("list[") + len("list[") :]
        return [_as_nodes(item, item_hint) for item in value]
    return _linked_list(value) if "ListNode" in hint else _tree(value)


def _linked_list(values: list[Any]) -> ListNode | None:
    head = None
    for value in reversed(values):
        head = ListNode(value, head)
    return head


def _tree(values: list[Any]) -> TreeNode | None:
    """The tree that `values` lists level by level, with None for a missing child."""
    nodes = [None if value is None else TreeNode(value) for value in values]
    children = iter(nodes[1:])
    for node in filter(None, nodes):
        node.left = next(children, None)
        node.right = next(children, None)
    return nodes[0] if nodes else None


def as_list(value: Any) -> Any:
    """The JSON form of an array, a linked list or a tree, whoever defined the node's class."""
    if hasattr(value, "left"):
        return _tree_values(value)
    if not hasattr(value, "next"):
        return value.tolist()
    values = {}
    while value is not None:
        if id(value) in values:
            raise ValueError("the linked list has a cycle")
        values[id(value)] = value.val
        value = value.next
    return list(values.values())


def _tree_values(root: Any) -> list[Any]:
    nodes = [root]
    for node in nodes:  # it grows as we go
        if node is not None:
            nodes += [node.left, node.right]
    while nodes[-1] is None:
        nodes.pop()
    return [None if node is None else node.val for node in nodes]
