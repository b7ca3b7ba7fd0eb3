"""The chart in the docs: headline ratios, and time and memory against the size of a graph."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, ScalarFormatter


def draw(
    bars: list[tuple[str, float, str]], curves: dict[str, list[dict[str, Any]]], path: Path
) -> None:
    figure = Figure(figsize=(11, 9), layout="constrained")
    top, bottom = figure.subfigures(2, 1, height_ratios=[3, 2])

    labels, ratios, texts = zip(*reversed(bars), strict=True)
    axes = top.subplots()
    drawn = axes.barh(labels, [value - 1 for value in ratios], left=1, color="#2a6fb0")
    axes.bar_label(drawn, texts, padding=4)
    axes.set(xscale="log", xlim=(1, max(ratios) * 1.6), xlabel="times as fast as the peer")
    axes.set_xticks([tick for tick in (1, 2, 3, 5, 10, 20, 50, 100) if tick < max(ratios) * 1.6])
    axes.xaxis.set(major_formatter=ScalarFormatter(), minor_formatter=NullFormatter())
    axes.spines[["top", "right"]].set_visible(False)

    panels = [("seconds", 1, "seconds"), ("peak_bytes", 2**20, "peak MiB")]
    for axes, (key, unit, label) in zip(bottom.subplots(1, 2), panels, strict=True):
        for shape, points in curves.items():
            sizes = [point["size"] for point in points]
            axes.loglog(sizes, [point[key] / unit for point in points], "o-", label=shape)
        axes.set(xlabel="nodes", ylabel=label)
        axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    bottom.suptitle(
        "A synthetic graph's whole life: build, sort, copy, lint, code, pickle, fold, prune, free"
    )
    figure.savefig(path, dpi=100)
