"""The report's pictures."""

import io
import math
import warnings
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from envfactory.errors import printable
from envfactory.sweeps.ranking import Ranking, Variant, bootstrap_interval, interquartile_mean

# Okabe and Ito's colours, which the colour-blind can tell apart.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
_GRAY = "#8a919a"
_WIDTH, _PANEL_COLUMNS, _MOST_SHOWN, _LONGEST_LINE = 10.0, 4, 48, 44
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


def pictures(ranking: Ranking) -> dict[str, bytes]:
    """SVG files, by caption."""
    shown = ranking.variants[:_MOST_SHOWN]
    which = f", for the best {len(shown)}" if len(shown) < len(ranking.variants) else ""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws the text, with its own fonts
        curves = _curves_together(shown) if len(shown) <= len(_COLOURS) else _curves_apart(shown)
        return {
            f"Learning curves{which}: interquartile mean over seeds, and its interval": _svg(curves),
            f"Final return{which}: interquartile mean, its interval, and a tick for each seed": _svg(
                _finals(ranking, shown)
            ),
        }


def _svg(figure: Figure) -> bytes:
    figure.savefig(buffer := io.BytesIO(), format="svg", metadata={"Date": None})
    return buffer.getvalue()


def _names(variants: list[Variant], separator: str) -> list[str]:
    return [separator.join(map(_cut, variant.short_name)) for variant in variants]


def _cut(text: str) -> str:
    text = printable(text)
    return text if len(text) <= _LONGEST_LINE else f"{text[: _LONGEST_LINE // 2]}…{text[-_LONGEST_LINE // 2 :]}"


def _draw_curve(axes: Any, variant: Variant, colour: str) -> Any:
    steps, returns = variant.curves
    if variant.interval:
        axes.fill_between(steps, *bootstrap_interval(returns), color=colour, alpha=0.16, linewidth=0)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    return axes.plot(steps, interquartile_mean(returns), color=colour, marker="o", markersize=3, linewidth=2)[0]


def _curves_together(variants: list[Variant]) -> Figure:
    figure = Figure((_WIDTH, 3.8), layout="constrained")
    axes = figure.subplots()
    lines = [_draw_curve(axes, variant, colour) for variant, colour in zip(variants, _COLOURS, strict=False)]
    axes.set(xlabel="agent steps", ylabel="raw return", xlim=(0, None))
    axes.legend(lines, _names(variants, "\n"), frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    return figure


def _curves_apart(variants: list[Variant]) -> Figure:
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
    figure.supylabel("raw return", fontsize=10)
    return figure


def _finals(ranking: Ranking, variants: list[Variant]) -> Figure:
    names = _names(variants, "  ")
    names = names if max(map(len, names)) <= 2 * _LONGEST_LINE else _names(variants, "\n")
    figure = Figure((_WIDTH, 0.8 + len(variants) * (0.3 + 0.16 * names[0].count("\n"))), layout="constrained")
    axes = figure.subplots()
    for row, variant in enumerate(variants):
        by_standing = _GRAY if ranking.standing(variant) == "behind" else _COLOURS[0]
        colour = _COLOURS[row] if len(variants) <= len(_COLOURS) else by_standing
        if variant.interval:
            axes.plot(variant.interval, [row, row], color=colour, alpha=0.3, linewidth=9, solid_capstyle="butt")
        axes.plot(variant.returns, [row] * len(variant.returns), "|", color="#22262b", markersize=7)
        axes.plot(variant.score, row, "o", color=colour, markersize=7)
    axes.set_yticks(range(len(variants)), names, fontsize=9)
    axes.set(xlabel="raw return", ylim=(len(variants) - 0.4, -0.6))
    return figure
