"""`envfactory report`."""

import argparse
from pathlib import Path
from typing import Any

from rich.text import Text

from envfactory.cli.output import Output, table
from envfactory.runs.wording import number
from envfactory.sweeps.directory import PAGE, TABLE, label
from envfactory.sweeps.ranking import CONFIDENCE, Ranking, Variant
from envfactory.sweeps.report import write_report


def execute(options: argparse.Namespace) -> Output:
    return report(Path(options.directory).expanduser().absolute())


def report(directory: Path) -> Output:
    results = write_report(directory)
    parts: list[Any] = []
    for ranking in results.rankings:
        parts += [_table(ranking), Text(ranking.verdict + "\n", "bold")]
    missing = [
        {
            "job": job.number,
            "swept": job.swept,
            "seed": job.seed,
            "status": result["status"],
            "error": result.get("error"),
        }
        for job, result in results.without_result
    ]
    parts += [
        Text(f"job {one['job']} ({label(one['swept'])} seed={one['seed']}): {one['error'] or one['status']}", "red")
        for one in missing
    ]
    parts += [f"report: {directory / PAGE}", f"table:  {directory / TABLE}"]
    data = {
        "directory": str(directory),
        "jobs": len(results.rows),
        "variants": [_facts(ranking, variant) for ranking in results.rankings for variant in ranking.variants],
        "verdicts": {ranking.env: ranking.verdict for ranking in results.rankings},
        "without_result": missing,
    }
    return Output(data, parts)


def _facts(ranking: Ranking, variant: Variant) -> dict[str, Any]:
    return {
        "env": ranking.env,
        "swept": variant.jobs[0].swept,
        "returns": variant.returns.tolist(),
        "mean_return": float(variant.returns.mean()),
        "interquartile_mean": variant.score,
        "interval": variant.interval,
        "standing": ranking.standing(variant),
        "steps_per_second": variant.steps_per_second,
    }


def _by_group(variant: Variant) -> list[str]:
    return [f"  {name}: {number(value)}" for name, value in variant.by_group.items() if len(variant.by_group) > 1]


def _table(ranking: Ranking) -> Any:
    figures = ["IQM", f"{CONFIDENCE:.0%} interval", "mean", "seeds"]
    made = table(">#", "variant", *(f">{name}" for name in figures), "<", title=f"Raw returns on {ranking.env}")
    for rank, variant in enumerate(ranking.variants, 1):
        made.add_row(
            str(rank),
            "\n".join([*variant.short_name, *_by_group(variant)]),
            number(variant.score),
            " to ".join(map(number, variant.interval or ())),
            number(variant.returns.mean()),
            str(len(variant.finished)),
            ranking.standing(variant),
            style="bold" if rank == 1 else None,
        )
    return made
