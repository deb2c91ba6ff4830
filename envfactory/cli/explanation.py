"""The facts of `envfactory explain`, drawn for a terminal."""

from collections.abc import Iterator
from typing import Any

from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from envfactory.cli.output import lines, warning
from envfactory.stages.params import format_value

Facts = dict[str, Any]
_MOST_COLUMNS_SHOWN = 32
_NAME_WIDTH = 24


def draw(facts: Facts) -> Iterator[Any]:
    yield _heading(facts)
    if entries := facts.get("per_env"):
        rows = [(Text(f"per_env.{place}", "cyan"), _entry(entry)) for place, entry in enumerate(entries)]
        yield from _section("Tasks, which the envs take in turn", rows)
    if facts["wrappers"]:
        rows = [(Text(one["path"], "cyan"), lines(Text(one["summary"]), _parameters(one))) for one in facts["wrappers"]]
        yield from _section("Stages" if facts.get("imports") else "Wrappers, innermost first", rows)
    for group in facts["groups"]:
        if group["agents"] or len(facts["groups"]) > 1:
            members = ", ".join(map(str, group["agents"])) or "for a central critic"
            yield Text.assemble((f"Group {group['name']}", "bold magenta"), f": {members}\n")
        yield from _draw_group(group)
    if facts.get("imports"):
        yield f"Loading this file imports {', '.join(facts['imports'])}, and so needs trust=True."
    yield from map(warning, facts["warnings"])


def _heading(facts: Facts) -> Text:
    notes = _given(facts)
    if "file" in facts:
        notes = ["saved with " + ", ".join(f"{name} {version}" for name, version in facts["versions"].items())]
    elif facts["num_envs"]:
        processes = f" in {_counted(facts['processes'], 'worker')}" if "processes" in facts else ""
        where = facts["backend"] or facts["device"] or "the library's default device"
        notes.append(f"{facts['num_envs']} envs on {where}{processes}, autoreset {facts['autoreset']}")
    notes += [f"episodes of at most {facts['max_steps']:,} steps"] if facts["max_steps"] else []
    return Text.assemble((facts.get("env") or facts["file"], "bold"), *(f"\n  {note}" for note in notes), "\n")


def _given(task: Facts) -> list[str]:
    options = {f"reset_options.{key}": value for key, value in task.get("reset_options", {}).items()}
    return [f"{key}={format_value(value)}" for key, value in (task.get("env_kwargs", {}) | options).items()]


def _entry(entry: Facts) -> Text:
    takers = Text(_counted(entry["envs"], "env"), "dim")
    if not entry["envs"]:
        takers = Text("no env, so it is scored but not trained on; raise num_envs", "yellow")
    return lines(Text(" ".join([entry["env"], *_given(entry)])), takers)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _section(title: str, rows: list[tuple[Text, Text]]) -> Iterator[Any]:
    grid = Table.grid(Column(no_wrap=True, min_width=_NAME_WIDTH), Column(overflow="fold"), padding=(0, 2))
    for row in rows:
        grid.add_row(*row)
    yield Text(title, "bold")
    yield Padding(grid, (0, 0, 1, 2), expand=False)


def _parameters(stage: Facts) -> Text:
    shown = [
        Text(f"{key}={format_value(value)}", "green" if key in stage["changed"] else "dim")
        for key, value in stage["parameters"].items()
        if key != "when"
    ]
    only = [] if stage["when"] == "always" else [Text(f"(only in {stage['when']})", "yellow")]
    return Text(" ").join(only + shown)


def _draw_group(group: Facts) -> Iterator[Any]:
    yield from _flow("Observation", "env", group["raw_observation_space"], group["observations"], "policy")
    for name, parts in group["layout"].items():
        rows = [
            (Text(f"{part['start']}:{part['stop']}"), Text.assemble(part["name"], (f"  {part['kind']}", "dim")))
            for part in parts[:_MOST_COLUMNS_SHOWN]
        ]
        more = [(Text("…"), Text(f"{len(parts) - len(rows)} more, in --json"))] if len(parts) > len(rows) else []
        yield from _section(f"Columns of {name or 'the observation'}", rows + more)
    if group["action_space"]:
        yield from _flow("Reward", "env", "a number", group["rewards"], "policy")
        yield from _flow("Action", "policy", group["action_space"], group["actions"], "env")
    if statistics := group["statistics"]:
        yield from _section("Statistics", [(Text(path, "cyan"), _spread(found)) for path, found in statistics.items()])


def _flow(title: str, source: str, given: str, steps: list[Facts], target: str) -> Iterator[Any]:
    rows = [(Text(f"from the {source}", "italic"), Text(given))]
    for step in steps:
        space = (
            Text("changes nothing here", "dim")
            if step["idle"]
            else Text(step["space"].replace("float64[]", "a number"))
        )
        rows.append((Text(f"↓ {step['path']}", "cyan"), lines(space, _parameters(step))))
    yield from _section(title, [*rows, (Text(f"to the {target}", "italic"), Text("" if steps else "as it is", "dim"))])


def _spread(found: Facts) -> Text:
    if "mean" not in found:
        return Text(f"{found['count']:,} samples")
    mean, deviation = (" to ".join(dict.fromkeys(f"{end:.4g}" for end in found[key])) for key in ("mean", "deviation"))
    return Text(f"{found['count']:,} samples, mean {mean}, deviation {deviation}")
