"""Arrays nested in dicts and tuples. Unlike dm-tree, this keeps a dict's order, and takes keys of any kind."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator
from operator import itemgetter
from typing import Any, TypeAlias

Tree: TypeAlias = Any
Path: TypeAlias = tuple[Hashable, ...]
Program: TypeAlias = Callable[[tuple[Tree, ...]], Tree]


def leaves(tree: Tree, path: Path = ()) -> list[tuple[Path, Any]]:
    if isinstance(tree, dict | tuple):
        entries = tree.items() if isinstance(tree, dict) else enumerate(tree)
        return [found for key, entry in entries for found in leaves(entry, (*path, key))]
    return [(path, tree)]


def refilled(tree: Tree, new_leaves: Iterable[Any]) -> Tree:
    return refiller(tree)([*new_leaves])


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


def refiller(tree: Tree, places: Iterator[int] | None = None) -> Callable[[list[Any]], Tree]:
    """From new leaves, in order, to a tree like this one."""
    places = places or itertools.count()
    if isinstance(tree, dict):
        entries = [(key, refiller(entry, places)) for key, entry in tree.items()]
        return lambda found: {key: refill(found) for key, refill in entries}
    if isinstance(tree, tuple):
        elements = [refiller(entry, places) for entry in tree]
        return lambda found: tuple([refill(found) for refill in elements])
    return itemgetter(next(places))
