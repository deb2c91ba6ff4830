"""python -m experiments.benchmark [--write]"""

import argparse
import os
import re
import warnings
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"  # before NumPy is imported

from matplotlib.figure import Figure

from envfactory.versions import installed_versions
from experiments.benchmark import (
    accelerated,
    agents,
    cases,
    in_sb3,
    opponents,
    recipes,
    scaling,
    stages,
    tensors,
    vectors,
)
from experiments.benchmark.timing import compare

DOCS = Path(__file__).resolve().parents[2] / "docs"


def table(header, rows):
    return "\n".join("| " + " | ".join(line) + " |" for line in [header, ["---"] * len(header), *rows])


def ratio(found):
    digits = 2 if found.ratio < 3 else 1
    return f"**{found.ratio:.{digits}f}** (" + " to ".join(f"{end:.{digits}f}" for end in found.quartiles) + ")"


def plot(results, path):
    figure = Figure((10, 0.42 * len(results) + 0.8), layout="constrained")
    axes = figure.subplots()
    ratios = [found.ratio for _, found in results]
    colours = ["#0072B2" if one >= 1 else "#D55E00" for one in ratios]
    bars = axes.barh(range(len(results)), [one - 1 for one in ratios], left=1, color=colours)
    axes.bar_label(bars, [f"{one:.2g}x" if one < 10 else f"{one:.0f}x" for one in ratios], padding=3)
    axes.set_yticks(range(len(results)), [f"{case.work}\nagainst {case.peer}" for case, _ in results], fontsize=8)
    axes.set(xscale="log", xlim=(0.08, 200), xlabel="the peer's time over ours (left of 1, we are slower)")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)


def measure():
    # First, since these are in wall time, and came out twice as slow when run after the other cases.
    tables = {name: table(*parts) for name, parts in (vectors.tables() | stages.tables() | agents.tables()).items()}
    overhead = [
        (case, compare(case.make_ours(), case.make_theirs(), 0.07))
        for case in cases.OVERHEAD + in_sb3.CASES + recipes.OVERHEAD + tensors.CASES
    ]
    overhead += recipes.measured_once()
    real = cases.END_TO_END + opponents.END_TO_END + accelerated.END_TO_END
    whole = [(case, compare(case.make_ours(), case.make_theirs(), 0.3)) for case in real]
    seconds = scaling.start_up(9)
    bare = next(iter(seconds.values()))
    tables |= {
        "overhead": table(
            ["Work", "Peer", "Ours, µs", "Peer's, µs", "Ratio"],
            [
                [case.work, case.peer, f"{x.ours * 1e6:,.1f}", f"{x.theirs * 1e6:,.1f}", ratio(x)]
                for case, x in overhead
            ],
        ),
        "end-to-end": table(
            ["Work", "Peer", "Ours", "Peer's", "Ratio"],
            [[c.work, c.peer, f"{c.rows / x.ours:,.0f}", f"{c.rows / x.theirs:,.0f}", ratio(x)] for c, x in whole],
        ),
        "scaling": table(
            ["What", "Smaller", "Larger"],
            [
                [f"{what}, with 1,024 and 10,240 envs", *(f"{one:,.0f}" for one in pair)]
                for what, pair in zip(
                    ["Nanoseconds per env and step", "Peak bytes per env"],
                    zip(scaling.per_env(1024, 0.3), scaling.per_env(10240, 0.3), strict=True),
                    strict=True,
                )
            ]
            + [
                [what, *(f"{function(steps):,.0f}" for steps in (100_000, 1_000_000))]
                for what, function in {
                    "KiB of resident memory gained in 100,000 and 1,000,000 steps": scaling.resident_growth,
                    "Nanoseconds per step of `transform`, for 100,000 and 1,000,000": scaling.transform_nanoseconds,
                }.items()
            ]
            + recipes.scaling_rows()
            + accelerated.scaling_rows(),
        ),
        "operators": table(["Path", "Operators", "Reads"], tensors.operator_rows()),
        "onnx": table(["Stacks", "onnxruntime, µs", "By hand, µs"], tensors.onnx_rows()),
        "start-up": table(
            ["Command", "Seconds", "Ratio"], [[k, f"{v:.2f}", f"{v / bare:.1f}"] for k, v in seconds.items()]
        ),
        "versions": ", ".join(f"{name} {version}" for name, version in installed_versions().items()) + ".",
    }
    return overhead + whole, tables


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--write", action="store_true", help="put the tables and the plot in docs/performance.md")
arguments = parser.parse_args()
warnings.simplefilter("ignore")
results, tables = measure()
print(*tables.values(), sep="\n\n")
plot(results, DOCS / "images" / "benchmark.png" if arguments.write else "benchmark.png")
if arguments.write:
    page = (DOCS / "performance.md").read_text(encoding="utf-8")
    for name, text in tables.items():
        page = re.sub(rf"(?s)(<!-- {name} -->).*?(<!-- end -->)", rf"\1\n{text}\n\2", page)
    (DOCS / "performance.md").write_text(page, encoding="utf-8")
