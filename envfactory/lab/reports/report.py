"""`results.csv` and `report.html`."""

import base64
import csv
import io
import re
import shlex
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from envfactory.envs.records.metrics import RETURN
from envfactory.files import write_atomically
from envfactory.lab.reports import statistics
from envfactory.lab.reports.fairness import series_for
from envfactory.lab.reports.jobs import Measure, Question, ReportedJob
from envfactory.lab.reports.plots import Pictures
from envfactory.lab.reports.ranking import Ranking
from envfactory.lab.reports.results import Results, collect
from envfactory.lab.reports.verdict import verdict
from envfactory.lab.runs.wording import number
from envfactory.lab.sweeps.directory import PAGE, TABLE, label

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


def write_report(directory: Path, asked: Question) -> Results:
    results = collect(directory, asked)
    write_atomically(directory / TABLE, _table(results).encode(errors="replace"))
    write_atomically(directory / PAGE, _page(results).encode(errors="replace"))
    return results


def _table(results: Results) -> str:
    measures = {env.env: env.measure for env in results.envs}
    rows = [_row(job, measures.get(job.env, Measure(RETURN))) for job in results.jobs]
    columns = list(dict.fromkeys(key for row in rows for key in row))
    writer = csv.writer(text := io.StringIO())
    writer.writerow(map(_cell, columns))
    writer.writerows([_cell(row.get(column)) for column in columns] for row in rows)
    return text.getvalue()


def _row(job: ReportedJob, ranked: Measure) -> dict[str, Any]:
    def score(measure: Measure) -> float | None:
        series = series_for(job, measure)
        return series.score if series else None

    outcome = job.outcome
    ours = {
        "seed": job.seed,
        "status": outcome.status,
        "mean_return": score(Measure(RETURN)),
        "episodes": outcome.episodes,
        "steps_per_second": outcome.steps_per_second,
        "steps_taken": outcome.steps,
        "overrides": shlex.join(job.overrides),
        "error": outcome.error,
        "score": score(ranked),
        "metric": ranked.metric,
        "scored_on": outcome.scored_on if outcome.series else None,
    }
    if len(outcome.groups) > 1:
        ours |= {f"return_{group}": score(Measure(RETURN, group)) for group in outcome.groups}
    swept = {f"swept.{key}" if key in ("job", *ours) else key: value for key, value in job.swept.items()}
    return {"job": job.name} | swept | ours


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    runs = isinstance(value, str) and re.match(r"[\t\r\n]|\s*[-+=@]", value) and not _NUMBER.fullmatch(value)
    return f"'{value}" if runs else value


def _marking(sentence: str, ranking: Ranking[Any]) -> Markup:
    """The variants' names have spaces, and would run into the words round them."""
    names = sorted((entry.name for entry in ranking.entries), key=len, reverse=True)
    parts = re.split(f"({'|'.join(map(re.escape, names))})", sentence)
    return Markup().join(Markup("<code>{}</code>").format(part) if part in names else part for part in parts)


def _page(results: Results) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    templates.filters |= {
        "number": number,
        "percent": "{:.0%}".format,
        "label": label,
        "verdict": verdict,
        "marking": _marking,
        "base64": lambda data: base64.b64encode(data).decode(),
    }
    warnings = {one["reason"]: one for job in results.jobs for one in job.outcome.warnings}
    return templates.get_template("report.html.jinja").render(
        results=results,
        pictures=Pictures(results),
        method=statistics,
        warnings=list(warnings.values()),
        versions=next((job.outcome.versions for job in results.jobs if job.outcome.versions), {}),
    )
