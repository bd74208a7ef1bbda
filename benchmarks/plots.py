"""The plots of notebooks/profile.ipynb, and the manual's charts.

python -m benchmarks.plots docs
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
RATIO_LABEL = "time ÷ floor, the time to move the data once (lower is better)"
KINDS = {
    "rows": "contiguous rows",
    "unaligned": "unaligned rows",
    "short": "short rows",
    "permuted": "permuted short rows",
    "list": "lists of tensors",
    "dim=0": "dim=0",
    "narrow": "dim=0, 2 to 16 columns",
}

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
    axes.set_xticks(values, [f"{value:,}" for value in values])
    axes.xaxis.set_minor_formatter(NullFormatter())
    finish(axes, label, "time (ms)")


def recorded_chart(suite: str = "forward") -> Figure:
    """Time ÷ floor of every forward projection in a suite, as recorded on an H100."""
    recorded = json.loads(RECORDED.read_text())
    records = [record for record in recorded["suites"][suite] if not record["transposed"]]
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
    finish(axes, RATIO_LABEL, "")
    form = "tables" if records[0]["tables"] else "a seed"
    figure.suptitle(f"Projection with {form} on an {recorded['machine']['gpu']}")
    figure.legend(loc="outside lower center", ncols=5, frameon=False, fontsize=9)
    return figure


def random_shapes_chart() -> Figure:
    """Time ÷ floor of the wide sweep's shapes, by kind of input, as recorded on an H100."""
    recorded = json.loads(RECORDED.read_text())
    records = recorded["suites"]["wide"]
    figure, axes = pyplot.subplots(figsize=(9.5, 4), layout="constrained")
    for tables, label, color, marker in [
        ("", "seed", "#0072B2", "o"),
        ("random", "tables", "#E69F00", "^"),
    ]:
        own = [record for record in records if record["tables"] == tables]
        rows = [list(KINDS).index(record["name"]) + (0.15 if tables else -0.15) for record in own]
        ratios = list(map(ratio, own))
        axes.scatter(ratios, rows, s=18, color=color, marker=marker, alpha=0.7, label=label)
    axes.axvline(1, color="black", linestyle="--", linewidth=1)
    axes.set_yticks(range(len(KINDS)), list(KINDS.values()), fontsize=9)
    axes.invert_yaxis()
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}×"))
    finish(axes, RATIO_LABEL, "")
    figure.suptitle(f"{len(records)} random shapes on an {recorded['machine']['gpu']}")
    figure.legend(loc="outside lower center", ncols=2, frameon=False, fontsize=9)
    return figure


def quality_chart() -> Figure:
    """The linear datamodeling score against all bytes stored, on the two language tasks."""
    figure, panels = pyplot.subplots(1, 2, figsize=(9.5, 4.6), layout="constrained", sharey=True)
    for axes, task, tokens in zip(panels, ("language", "short-texts"), (256, 128), strict=True):
        recorded = json.loads((RECORDED.parent / "quality" / f"{task}.json").read_text())
        plot_quality(axes, recorded["results"])
        axes.set_title(f"{recorded['samples']:,} texts of {tokens} tokens", fontsize=10)
    panels[0].set_ylabel("linear datamodeling score (higher is better)")
    figure.suptitle("How well scores predict the retraining of distilgpt2, with 95% intervals")
    handles, labels = panels[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=3, frameon=False, fontsize=9)
    return figure


def plot_quality(axes: Axes, results: list[Record]) -> None:
    for name, label, color, marker in [
        ("Index", "sjlt's Index", "#0072B2", "o"),
        ("Index without curvature_loss", "The same without curvature_loss", "#56B4E9", "v"),
        ("A store in 1 bit, by influence", "A store alone, by influence", "#E69F00", "^"),
        ("A store in 1 bit, by cosine", "A store alone, by cosine", "#009E73", "s"),
        ("bergson", "bergson's sketches, with sampled labels", "#D55E00", "X"),
    ]:
        points = [each for each in results if each["name"] == name]
        megabytes = [each["total_bytes"] / 1e6 for each in points]
        values = [each["lds"] for each in points]
        margins = [each["lds_margin"] for each in points]
        look = {"color": color, "marker": marker, "linestyle": "none", "capsize": 3}
        axes.errorbar(megabytes, values, margins, label=label, **look)
    for each in (each for each in results if not each["total_bytes"]):
        axes.axhline(each["lds"], color="black", linestyle="--", linewidth=1)
        axes.annotate(f"{each['name']}, with no index", (300, each["lds"] + 0.006), fontsize=9)
    axes.set(xlim=(0, 850), ylim=(0.1, 0.6))
    finish(axes, "MB stored in all, with H", "")


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    recorded_chart("forward").savefig(folder / "speed.png", dpi=130)
    recorded_chart("tables").savefig(folder / "speed-tables.png", dpi=130)
    random_shapes_chart().savefig(folder / "speed-random-shapes.png", dpi=130)
    quality_chart().savefig(folder / "quality.png", dpi=130)
