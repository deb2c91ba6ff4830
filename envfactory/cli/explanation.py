"""The facts of `envfactory explain`, drawn for a terminal."""

from collections.abc import Iterator
from typing import Any

from rich.text import Text

from envfactory.cli.output import table, warning
from envfactory.stages.params import spell

Facts = dict[str, Any]
_MOST_COLUMNS_SHOWN = 32


def draw(facts: Facts) -> Iterator[Any]:
    yield _heading(facts)
    if facts["wrappers"]:
        made = table("stage", "parameters", "", title="Stages" if facts.get("imports") else "Wrappers, innermost first")
        for stage in facts["wrappers"]:
            made.add_row(Text(stage["path"], "cyan"), _parameters(stage), Text(stage["summary"], "dim"))
        yield made
    for group in facts["groups"]:
        if group["agents"] or len(facts["groups"]) > 1:
            members = ", ".join(map(str, group["agents"])) or "for a central critic"
            yield Text.assemble((f"Group {group['name']}", "bold magenta"), f": {members}")
        yield from _draw_group(group)
    if facts.get("imports"):
        yield f"Loading this file imports {', '.join(facts['imports'])}, and so needs trust=True."
    yield from map(warning, facts["warnings"])


def _heading(facts: Facts) -> Text:
    notes = [f"{key}={spell(value)}" for key, value in facts.get("env_kwargs", {}).items()]
    if "file" in facts:
        notes = ["saved with " + ", ".join(f"{name} {version}" for name, version in facts["versions"].items())]
    elif facts["num_envs"]:
        notes.append(f"{facts['num_envs']} envs on {facts['backend']}, autoreset {facts['autoreset']}")
    notes += [f"episodes of at most {facts['max_steps']:,} steps"] if facts["max_steps"] else []
    return Text.assemble((facts.get("env") or facts["file"], "bold"), *(f"\n  {note}" for note in notes), "\n")


def _parameters(stage: Facts) -> Text:
    return Text(" ").join(
        Text(f"{key}={spell(value)}", "green" if key in stage["changed"] else "dim")
        for key, value in stage["parameters"].items()
    )


def _draw_group(group: Facts) -> Iterator[Any]:
    made = table("", "stage", "parameters", "gives")
    flows = [
        ("observation", "env", group["raw_observation_space"], group["observations"], "policy"),
        ("reward", "env", "raw", group["rewards"], "policy"),
        ("action", "policy", group["action_space"], group["actions"], "env"),
    ]
    for flow, source, given, steps, target in flows if group["action_space"] else flows[:1]:
        made.add_row(Text(flow, "bold"), Text(f"from the {source}", "italic"), "", given)
        for step in steps:
            space = (
                Text("(nothing to do here)", "dim") if step["idle"] else step["space"].replace("float64[]", "a number")
            )
            made.add_row("", Text(f"↓ {step['path']}", "cyan"), _parameters(step), space)
        made.add_row("", Text(f"to the {target}{'' if steps else ', as it is'}", "italic"), "", "", end_section=True)
    yield made
    for name, parts in group["layout"].items():
        made = table(">columns", "hold", "", title=f"Layout of {name or 'the observation'}")
        for part in parts[:_MOST_COLUMNS_SHOWN]:
            made.add_row(f"{part['start']}:{part['stop']}", part["name"], Text(part["kind"], "dim"))
        if len(parts) > _MOST_COLUMNS_SHOWN:
            made.add_row("…", f"{len(parts) - _MOST_COLUMNS_SHOWN} more, in --json")
        yield made
    if group["statistics"]:
        made = table("stage", ">samples", ">mean", ">deviation", title="Statistics")
        for path, found in group["statistics"].items():
            spans = (" to ".join(dict.fromkeys(f"{end:.4g}" for end in found[key])) for key in ("mean", "deviation"))
            made.add_row(Text(path, "cyan"), f"{found['count']:,}", *spans)
        yield made
