"""`envfactory report`."""

import argparse
from pathlib import Path
from typing import Any

from rich.table import Table
from rich.text import Text

from envfactory.cli.output import Output, table
from envfactory.lab.reports.across import Effect, Overall
from envfactory.lab.reports.jobs import Measure, Question
from envfactory.lab.reports.ranking import FIRST, Entry, Ranking, Variant
from envfactory.lab.reports.report import write_report
from envfactory.lab.reports.results import EnvResults, Results
from envfactory.lab.reports.statistics import CONFIDENCE
from envfactory.lab.reports.verdict import verdict
from envfactory.lab.runs.wording import number
from envfactory.lab.sweeps.directory import PAGE, TABLE, label


def execute(options: argparse.Namespace) -> Output:
    return report(Path(options.directory).expanduser().absolute(), options)


def report(directory: Path, options: argparse.Namespace) -> Output:
    measure = Measure(options.metric.removeprefix("-"), options.group)
    results = write_report(directory, Question(measure, measure.metric != options.metric, options.over == "training"))
    asked = {"directory": str(directory), **measure._asdict(), "over": options.over}
    return Output(asked | _facts(results), _parts(results, directory))


def _facts(results: Results) -> dict[str, Any]:
    return {
        "jobs": len(results.jobs),
        "variants": [_variant_facts(env, variant) for env in results.envs for variant in env.ranking.entries],
        "verdicts": {env.env: env.verdict for env in results.envs},
        "scored_on": {env.env: env.scored_on for env in results.envs},
        "overall": _overall_facts(results.overall, results.comparable) if results.overall else None,
        "effects": [_effect_facts(effect) for effect in results.effects],
        "notes": [*results.notes, *(f"{env.env}: {note}" for env in results.envs for note in env.notes)],
        "without_result": [
            {
                "job": job.name,
                "swept": job.swept,
                "seed": job.seed,
                "status": job.outcome.status,
                "error": job.outcome.error,
            }
            for job in results.without_result
        ],
    }


def _entry_facts(ranking: Ranking[Any], entry: Entry) -> dict[str, Any]:
    return {
        "interquartile_mean": entry.score,
        "interval": entry.interval,
        "standing": ranking.standing(entry),
        "seeds_needed": ranking.seeds_needed.get(entry),
    }


def _variant_facts(env: EnvResults, variant: Variant) -> dict[str, Any]:
    return {
        "env": env.env,
        "swept": variant.jobs[0].swept,
        "returns": variant.returns,
        "mean_return": sum(variant.returns) / max(len(variant.returns), 1),
        "metric": env.measure.metric,
        "lower_is_better": env.ranking.sign < 0,
        "scores": variant.scores.tolist(),
        **_entry_facts(env.ranking, variant),
        "steps_per_second": variant.steps_per_second,
    }


def _overall_facts(overall: Overall, envs: list[str]) -> dict[str, Any]:
    variants = []
    for entry in overall.entries:
        lead = overall.improvements.get(entry)
        improvement = vars(lead) if lead else None
        variants.append(
            {"swept": entry.settings, **_entry_facts(overall, entry), "probability_of_improvement": improvement}
        )
    return {"envs": envs, "verdict": verdict(overall), "variants": variants}


def _effect_facts(effect: Effect) -> dict[str, Any]:
    values = {entry.settings[effect.key]: entry.score for entry in effect.values.entries}
    return {"key": effect.key, "values": values, "worth": effect.worth, "finding": effect.finding}


def _parts(results: Results, directory: Path) -> list[Any]:
    """What sums up comes last, where a terminal leaves it in view."""
    parts: list[Any] = []
    for env in results.envs:
        parts += [_env_table(env), *(Text(note, "yellow") for note in env.notes), Text(env.verdict + "\n", "bold")]
    if results.effects:
        parts.append(_effects_table(results.effects))
    if results.overall:
        parts += [_overall_table(results.overall), Text(verdict(results.overall) + "\n", "bold")]
    parts += [Text(note, "yellow") for note in results.notes]
    parts += [
        Text(f"job {job.name} ({label(job.swept)} seed={job.seed}): {job.outcome.error or job.outcome.status}", "red")
        for job in results.without_result
    ]
    return [*parts, f"report: {directory / PAGE}", f"table:  {directory / TABLE}"]


def _ranking_table(ranking: Ranking[Any], title: str, columns: dict[str, list[str]], names: list[list[str]]) -> Table:
    figures = ["IQM", f"{CONFIDENCE:.0%} interval", *columns]
    made = table(">#", "variant", *(f">{name}" for name in figures), "<", title=title)
    for place, entry in enumerate(ranking.entries):
        made.add_row(
            "" if ranking.obstacle else str(place + 1),
            "\n".join(names[place]),
            number(entry.score),
            " to ".join(map(number, entry.interval or ())),
            *(column[place] for column in columns.values()),
            ranking.standing(entry),
            style="bold" if ranking.standing(entry) == FIRST else None,
        )
    return made


def _env_table(env: EnvResults) -> Table:
    variants = env.ranking.entries
    columns = {"mean": [number(one.mean) for one in variants], "seeds": [str(one.seeds) for one in variants]}
    names = [
        [*one.short_name, *(f"  {group}: {number(value)}" for group, value in one.by_group.items())] for one in variants
    ]
    return _ranking_table(env.ranking, f"{env.env}: {env.quantity} in {env.scored_on}", columns, names)


def _overall_table(overall: Overall) -> Table:
    columns = {"first beats it": ["", *(f"{lead.probability:.0%}" for lead in overall.improvements.values())]}
    names = [entry.short_name for entry in overall.entries]
    return _ranking_table(overall, "Over all envs: normalised score", columns, names)


def _effects_table(effects: list[Effect]) -> Table:
    made = table("key", "its values' scores", ">worth", "<", title="What each key is worth")
    for effect in effects:
        values = [f"{entry.settings[effect.key]}: {number(entry.score)}" for entry in effect.values.entries]
        made.add_row(effect.key, "\n".join(values), number(effect.worth), effect.finding)
    return made
