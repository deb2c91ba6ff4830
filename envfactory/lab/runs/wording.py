"""How results are written for people."""

from collections.abc import Collection

from envfactory.errors import suggest


def unknown_group(name: str, known: Collection[str]) -> str:
    fix = suggest(name, known) if known else "These envs have one agent, so leave it out."
    return f"--group is {name}, which is no group or agent of these jobs. {fix}"


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.1f}" if abs(value) >= 10 else f"{value:.3g}"
