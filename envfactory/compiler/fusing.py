"""Which values are kept in memory. Any other is worked out inside each loop that uses it, one number at a time."""

from collections.abc import Hashable, Iterable, Sequence

from envfactory.compiler.graph import (
    DTYPES,
    CallPython,
    Gather,
    Literal,
    Map,
    Node,
    Require,
    Reshape,
    Ufunc,
    UntraceableDtype,
    View,
)

_WORTH_KEEPING = 8  # operations; a cheaper value is worked out again by each of its users
_DEEPEST = 100  # operations in a chain, which `loops` follows by recursion
_FUSIBLE = (Literal, Map, View, Gather)


def fuse(nodes: Sequence[Node], results: Iterable[Node]) -> list[Node]:
    """The nodes that need memory or have an effect, in order, without those that nothing uses."""
    kept = set(results)
    needed = kept | {node for node in nodes if isinstance(node, Require | CallPython)}
    for node in reversed(nodes):
        if node in needed:
            needed.update(node.operands)
            kept.update(_needs_in_memory(node))
    nodes = [node for node in nodes if node in needed]
    if odd := [node.dtype for node in nodes if node.dtype not in DTYPES]:
        raise UntraceableDtype(f"only bool, integers, float32 and float64 can be compiled, and not {odd[0]}")
    kept.update(node for node in nodes if not isinstance(node, _FUSIBLE))

    cost: dict[Node, int] = {}
    depth: dict[Node, int] = {}
    for node in nodes:
        inside = [one for one in node.operands if one not in kept]
        cost[node] = min(isinstance(node, Map | Gather) + sum(cost[one] for one in inside), _DEEPEST)
        depth[node] = 1 + max((depth[one] for one in inside), default=0)
        if depth[node] > _DEEPEST:
            kept.add(node)

    # A use is a loop, and the views between it and the node, since each view asks for other elements.
    uses: dict[Node, set[Hashable]] = {node: set() for node in nodes}
    for node in reversed(nodes):
        if len(uses[node]) > 1 and not isinstance(node, View) and cost[node] > _WORTH_KEEPING / (len(uses[node]) - 1):
            kept.add(node)
        own = {node} if node in kept else uses[node]
        for operand in node.operands:
            uses[operand].update({(use, node) for use in own} if isinstance(node, View) else own)
    return [node for node in nodes if node in kept]


def _needs_in_memory(node: Node) -> Sequence[Node]:
    if isinstance(node, Reshape | Ufunc | Require | CallPython):
        return node.operands
    if isinstance(node, Gather):
        return [node.operands[0], _under_views(node.operands[1])]
    if isinstance(node, View) and node.size > node.operands[0].size > 1:  # each element would be worked out many times
        return [_under_views(node.operands[0])]
    return ()


def _under_views(node: Node) -> Node:
    while isinstance(node, View):
        node = node.operands[0]
    return node
