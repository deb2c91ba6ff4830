"""`results.csv` and `report.html`."""

import base64
import csv
import io
import re
import shlex
from pathlib import Path
from typing import Any

import jinja2

from envfactory.files import write_atomically
from envfactory.runs.wording import number
from envfactory.sweeps import ranking
from envfactory.sweeps.directory import PAGE, TABLE, label
from envfactory.sweeps.plots import pictures
from envfactory.sweeps.ranking import Results

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


def write_report(directory: Path) -> Results:
    results = ranking.collect(directory)
    write_atomically(directory / TABLE, _table(results).encode(errors="replace"))
    write_atomically(directory / PAGE, _page(results).encode(errors="replace"))
    return results


def _table(results: Results) -> str:
    rows = []
    for job, result in results.rows:
        groups = result.get("returns_by_group", {})
        row = {"job": job.number, **job.swept, "seed": job.seed, "status": result["status"]}
        row |= {key: result.get(key) for key in ("mean_return", "episodes", "steps_per_second")}
        row |= {
            "steps_taken": result.get("steps"),
            "overrides": shlex.join(job.overrides),
            "error": result.get("error"),
        }
        rows.append(row | {f"return_{name}": value for name, value in groups.items() if len(groups) > 1})
    columns = list(dict.fromkeys(key for row in rows for key in row))
    writer = csv.writer(text := io.StringIO())
    writer.writerow(map(_cell, columns))
    writer.writerows([_cell(row.get(column)) for column in columns] for row in rows)
    return text.getvalue()


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    runs = isinstance(value, str) and re.match(r"[\t\r\n]|\s*[-+=@]", value) and not _NUMBER.fullmatch(value)
    return f"'{value}" if runs else value


def _page(results: Results) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    templates.filters |= {"number": number, "label": label, "base64": lambda data: base64.b64encode(data).decode()}
    warnings = {one["reason"]: one for _, result in results.rows for one in result.get("warnings", ())}
    versions: dict[str, str] = next((result["versions"] for _, result in results.rows if "versions" in result), {})
    return templates.get_template("report.html.jinja").render(
        results=results,
        command=shlex.join(["envfactory", "sweep", *results.sweep.arguments]),
        pictures=pictures,
        method=ranking,
        warnings=list(warnings.values()),
        versions=versions,
    )
