"""The plots of notebooks/profile.ipynb, and the README's chart.

python -m benchmarks.plots docs/speed.png
"""

import json
import sys
from collections.abc import Sequence
from pathlib import Path

from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, StrMethodFormatter

from benchmarks.measure import Record
from benchmarks.report import LEGACY, ratio

RECORDED = Path(__file__).with_name("h100.json")

# A colour-blind safe palette, with a marker for each so that colour is never the only cue.
STYLES = {
    "sjlt": ("sjlt", "#0072B2", "o"),
    LEGACY: (LEGACY, "#D55E00", "X"),
    "scatter_add_": ("PyTorch scatter_add_", "#E69F00", "^"),
    "torch.sparse": ("torch.sparse CSR product", "#009E73", "s"),
    "dense": ("dense Gaussian", "#CC79A7", "D"),
    "independent": ("independent rows", "#56B4E9", "v"),
}


def style(name: str) -> dict[str, str]:
    return dict(zip(("label", "color", "marker"), STYLES[name], strict=True))


def finish(axes: Axes, x_label: str, y_label: str) -> None:
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def plot_times(axes: Axes, values: Sequence[float], records: list[Record], label: str) -> None:
    """One line for each method, and one for the floor."""
    for name in STYLES:
        points = [
            (value, 1e3 * record["times"][name])
            for value, record in zip(values, records, strict=True)
            if name in record["times"]
        ]
        if points:
            axes.plot(*zip(*points, strict=True), **style(name))
    axes.plot(values, [1e3 * record["floor"] for record in records], "k--", label="floor")
    axes.set(xscale="log" if min(values) > 0 else "linear", yscale="log")
    axes.set_xticks(values, [f"{value:,g}" for value in values])
    axes.xaxis.set_minor_formatter(NullFormatter())
    finish(axes, label, "time (ms)")


def recorded_chart(suite: str = "forward") -> Figure:
    """Time ÷ floor of every shape in a suite, as recorded on an H100."""
    recorded = json.loads(RECORDED.read_text())
    records = recorded["suites"][suite]
    figure, axes = pyplot.subplots(figsize=(9.5, 1.8 + 0.27 * len(records)), layout="constrained")
    for name in STYLES:
        rows = [row for row, record in enumerate(records) if name in record["times"]]
        if rows:
            ratios = [ratio(records[row], name) for row in rows]
            axes.scatter(ratios, rows, zorder=4 if name == "sjlt" else 3, **style(name))
    axes.axvline(1, color="black", linestyle="--", linewidth=1)
    labels = [
        "{batch:,} × {d:,} → {k:,}, c = {c}, {dtype}".format(**record)
        + ("" if record["layout"] == "rows" else f", {record['layout']}")
        for record in records
    ]
    axes.set_yticks(range(len(records)), labels, fontsize=9)
    axes.set(xscale="log", ylim=(len(records) - 0.5, -0.5))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}×"))
    finish(axes, "time ÷ time to move the input and output once (lower is better)", "")
    figure.suptitle(f"{suite.capitalize()} on an {recorded['machine']['gpu']}")
    figure.legend(loc="outside lower center", ncols=5, frameon=False, fontsize=9)
    return figure


if __name__ == "__main__":
    recorded_chart().savefig(sys.argv[1], dpi=130)
