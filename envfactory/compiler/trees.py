"""Arrays nested in dicts and tuples. Unlike dm-tree, this keeps a dict's order, and takes keys of any kind."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeAlias

Tree: TypeAlias = Any
Path: TypeAlias = tuple[Hashable, ...]
Program: TypeAlias = Callable[[tuple[Tree, ...]], Tree]


def leaves(tree: Tree, path: Path = ()) -> list[tuple[Path, Any]]:
    if isinstance(tree, dict | tuple):
        entries = tree.items() if isinstance(tree, dict) else enumerate(tree)
        return [found for key, entry in entries for found in leaves(entry, (*path, key))]
    return [(path, tree)]


def refilled(tree: Tree, new_leaves: Iterator[Any]) -> Tree:
    if isinstance(tree, dict):
        return {key: refilled(entry, new_leaves) for key, entry in tree.items()}
    if isinstance(tree, tuple):
        return tuple([refilled(entry, new_leaves) for entry in tree])
    return next(new_leaves)


def at(tree: Tree, path: Path) -> Any:
    for key in path:
        tree = tree[key]
    return tree


def mapped(function: Callable[[Any], Any], tree: Tree) -> Tree:
    """`function` of each leaf that is not None."""
    if isinstance(tree, dict):
        return {key: mapped(function, entry) for key, entry in tree.items()}
    if isinstance(tree, tuple):
        return tuple([mapped(function, entry) for entry in tree])
    return tree if tree is None else function(tree)
