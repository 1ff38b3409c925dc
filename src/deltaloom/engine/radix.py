"""A radix tree from sequences of token ids to values."""

from array import array
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Generic, TypeAlias, TypeVar

Tokens: TypeAlias = "array[int]"
V = TypeVar("V")


def common_length(a: Tokens, b: Tokens) -> int:
    """How many tokens two sequences share at their start."""
    return bisect_left(range(min(len(a), len(b))), True, key=lambda last: a[: last + 1] != b[: last + 1])


@dataclass(eq=False)
class Node(Generic[V]):
    """`edge` leads here from the parent. Any node but the root has a value, or several children."""

    edge: Tokens
    parent: "Node[V] | None" = None
    value: V | None = None
    children: dict[int, "Node[V]"] = field(default_factory=dict)  # By the first token of their edges.


class RadixTree(Generic[V]):
    def __init__(self) -> None:
        self.root: Node[V] = Node(array("i"))

    def match(self, tokens: Tokens) -> tuple[list[V], int]:
        """The values at prefixes of `tokens`, shortest first, and how far `tokens` runs along the tree."""
        values: list[V] = []
        node, length = self.root, 0
        while length < len(tokens) and (child := node.children.get(tokens[length])):
            if (ahead := tokens[length : length + len(child.edge)]) != child.edge:
                return values, length + common_length(ahead, child.edge)
            node, length = child, length + len(child.edge)
            if node.value is not None:
                values.append(node.value)
        return values, length

    def insert(self, tokens: Tokens, value: V) -> Node[V]:
        node, length = self.root, 0
        while length < len(tokens):
            if not (child := node.children.get(tokens[length])):
                child = _attach(node, Node(tokens[length:]))
            elif (ahead := tokens[length : length + len(child.edge)]) != child.edge:
                shared = common_length(ahead, child.edge)
                lower, child = child, _attach(node, Node(child.edge[:shared]))
                lower.edge = lower.edge[shared:]
                _attach(child, lower)
            node, length = child, length + len(child.edge)
        node.value = value
        return node

    def remove(self, node: Node[V]) -> None:
        node.value = None
        while node.parent and node.value is None and len(node.children) < 2:
            del node.parent.children[node.edge[0]]
            for child in node.children.values():
                child.edge = node.edge + child.edge
                _attach(node.parent, child)
            node = node.parent

    def links(self) -> Iterator[tuple[V | None, V]]:
        """Each value, after the nearest one above it."""
        stack: list[tuple[V | None, Node[V]]] = [(None, self.root)]
        while stack:
            above, node = stack.pop()
            if node.value is not None:
                yield above, node.value
                above = node.value
            stack += ((above, child) for child in node.children.values())


def _attach(parent: Node[V], child: Node[V]) -> Node[V]:
    parent.children[child.edge[0]], child.parent = child, parent
    return child
