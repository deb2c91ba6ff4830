"""The report's pictures."""

import io
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from envfactory.errors import printable
from envfactory.lab.reports.ranking import BEHIND, Entry, Ranked, Ranking, Variant
from envfactory.lab.reports.results import EnvResults, Results
from envfactory.lab.reports.statistics import bootstrap_interval, interquartile_mean

# Okabe and Ito's colours, which the colour-blind can tell apart.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
_GRAY = "#8a919a"
_WIDTH, _PANEL_COLUMNS, _LONGEST_LINE = 10.0, 4, 44
_MOST_SHOWN, _MOST_ENVS = 48, 12  # more would be slow to draw, and nobody would read them
_STYLE: Any = {
    "text.parse_math": False,  # a $ in a name is a dollar sign
    "svg.fonttype": "none",
    "svg.hashsalt": "envfactory",
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": _GRAY,
    "axes.grid": True,
    "grid.color": "#eceef1",
    "axes.axisbelow": True,
}


class Pictures:
    """SVG files by caption. Where there are colours enough, a variant has the same one on every env."""

    def __init__(self, results: Results) -> None:
        self._envs = results.envs[:_MOST_ENVS]
        rankings: list[Ranking[Any]] = [*filter(None, [results.overall]), *(env.ranking for env in self._envs)]
        names = dict.fromkeys(entry.name for ranking in rankings for entry in ranking.entries)
        self._colours = dict(zip(names, _COLOURS, strict=False)) if len(names) <= len(_COLOURS) else {}

    def overall(self, ranking: Ranking[Entry]) -> dict[str, bytes]:
        shown, which = _best_of(ranking.entries, _MOST_SHOWN)
        caption = f"Normalised score{which}: interquartile mean, its interval, and a tick for each job"
        with _styled():
            return {caption: _svg(_finals(ranking, shown, self._colours_of(shown), "normalised score"))}

    def on_env(self, env: EnvResults) -> dict[str, bytes]:
        if env not in self._envs:
            return {}
        shown, which = _best_of(env.ranking.entries, max(_MOST_SHOWN // len(self._envs), len(_COLOURS)))
        colours, quantity = self._colours_of(shown), _cut(env.quantity)
        score = "Area under the learning curve" if env.over_training else "Final score"
        with _styled():
            curves = _curves_together(shown, colours, quantity) if colours else _curves_apart(shown, quantity)
            finals = _finals(env.ranking, shown, colours, quantity)
            return {
                f"Learning curves{which}: interquartile mean over seeds, and its interval": _svg(curves),
                f"{score}{which}: interquartile mean, its interval, and a tick for each seed": _svg(finals),
            }

    def _colours_of(self, shown: Sequence[Entry]) -> list[str]:
        if self._colours:
            return [self._colours[entry.name] for entry in shown]
        return list(_COLOURS[: len(shown)]) if len(shown) <= len(_COLOURS) else []


def _best_of(entries: list[Ranked], most: int) -> tuple[list[Ranked], str]:
    return entries[:most], f", for the best {most}" if most < len(entries) else ""


@contextmanager
def _styled() -> Iterator[None]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws the text, with its own fonts
        yield


def _svg(figure: Figure) -> bytes:
    figure.savefig(buffer := io.BytesIO(), format="svg", metadata={"Date": None})
    return buffer.getvalue()


def _names(variants: Sequence[Entry], separator: str) -> list[str]:
    return [separator.join(map(_cut, variant.short_name)) for variant in variants]


def _cut(text: str) -> str:
    text = printable(text)
    return text if len(text) <= _LONGEST_LINE else f"{text[: _LONGEST_LINE // 2]}…{text[-_LONGEST_LINE // 2 :]}"


def _draw_curve(axes: Any, variant: Variant, colour: str) -> Any:
    steps, returns = variant.curves
    if band := bootstrap_interval([returns]):
        axes.fill_between(steps, *band, color=colour, alpha=0.16, linewidth=0)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    return axes.plot(steps, interquartile_mean(returns), color=colour, marker="o", markersize=3, linewidth=2)[0]


def _curves_together(variants: list[Variant], colours: list[str], quantity: str) -> Figure:
    figure = Figure((_WIDTH, 3.4), layout="constrained")
    axes = figure.subplots()
    lines = [_draw_curve(axes, variant, colour) for variant, colour in zip(variants, colours, strict=True)]
    axes.set(xlabel="agent steps", ylabel=quantity, xlim=(0, None))
    axes.legend(lines, _names(variants, "\n"), frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    return figure


def _curves_apart(variants: list[Variant], quantity: str) -> Figure:
    rows, names = math.ceil(len(variants) / _PANEL_COLUMNS), _names(variants, "\n")
    figure = Figure((_WIDTH, rows * (1.45 + 0.14 * names[0].count("\n")) + 0.5), layout="constrained")
    panels = figure.subplots(rows, _PANEL_COLUMNS, sharex=True, sharey=True).ravel()
    steps, returns = variants[0].curves
    for rank, (axes, variant, name) in enumerate(zip(panels, variants, names, strict=False), 1):
        axes.plot(steps, interquartile_mean(returns), color=_GRAY, linewidth=1, linestyle="--")
        _draw_curve(axes, variant, _COLOURS[0])
        axes.set_title(f"{rank}. {name}", loc="left", fontsize=8)
        axes.xaxis.set_major_locator(MaxNLocator(3))
        axes.tick_params(labelsize=8, labelbottom=rank > len(variants) - _PANEL_COLUMNS)
    for axes in panels[len(variants) :]:
        axes.set_visible(False)
    figure.supxlabel("agent steps (the dashed line is the first variant)", fontsize=10)
    figure.supylabel(quantity, fontsize=10)
    return figure


def _finals(ranking: Ranking[Ranked], variants: list[Ranked], colours: list[str], quantity: str) -> Figure:
    names = _names(variants, "  ")
    names = names if max(map(len, names)) <= 2 * _LONGEST_LINE else _names(variants, "\n")
    figure = Figure((_WIDTH, 0.8 + len(variants) * (0.3 + 0.16 * names[0].count("\n"))), layout="constrained")
    axes = figure.subplots()
    for row, variant in enumerate(variants):
        by_standing = _GRAY if ranking.standing(variant) == BEHIND else _COLOURS[0]
        colour = colours[row] if colours else by_standing
        if variant.interval:
            axes.plot(variant.interval, [row, row], color=colour, alpha=0.3, linewidth=9, solid_capstyle="butt")
        axes.plot(variant.scores, [row] * len(variant.scores), "|", color="#22262b", markersize=7)
        axes.plot(variant.score, row, "o", color=colour, markersize=7)
    axes.set_yticks(range(len(variants)), names, fontsize=9)
    axes.set(xlabel=quantity, ylim=(len(variants) - 0.4, -0.6))
    return figure
