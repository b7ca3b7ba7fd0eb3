"""Rewrite the figures in the docs from a run of perf/: python -m perf.report RESULTS.json"""

import json
import re
import sys
from collections import defaultdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from perf.chart import draw

ROOT = Path(__file__).parents[1]
SECTIONS = {
    "test_jobs": "Whole jobs, with the switch off and on",
    "test_simplify": "`simplify` and rules on ONNX",
    "test_onnx": "`fold` on ONNX, file to file",
    "test_folding": "Folding in PyTorch",
    "test_inference": "Each call of a folded model",
    "test_rewriting": "Rules and `simplify` in PyTorch",
    "test_dropin": "Single torch.fx operations under `install()`",
    "test_partitioning": "Partitioning and matching under `install()`",
    "test_passes": "`fastfx.passes` and the executor",
    "test_core": "fastfx's own graphs",
}
# The rows that the README repeats and the chart shows. Each stands against its fastest peer.
HEADLINES = [
    "export: 32-layer Llama",
    "export, decomposition and first call: 16-layer Llama",
    "export, decomposition and first call: ResNet-50",
    "the same with dynamic shapes: 8-layer Llama",
    "training step through AOTAutograd: 8-layer Llama",
    "Inductor, less its C++ compiler: 8-layer Llama",
    "ONNX export: 12-layer Llama",
    "ExecuTorch lowering to XNNPACK: 6-layer Llama",
    "simplify ONNX BERT-base",
    "simplify ONNX ResNet-50",
    "fold an exported 8-layer Llama",
    "partition, fuse and run a 32-layer Llama",
]
SYNTHETIC_HEADLINES = ["build a graph", "symbolic_trace", "fold 10,000 nodes"]
PACKAGES = ["torch", "numpy", "onnx", "onnxruntime", "onnxscript", "onnxslim", "onnxsim"]

Row = dict[str, Any]


def duration(seconds: float) -> str:
    seconds = float(f"{seconds:.3g}")
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:g} {unit}"


def ratio(row: Row) -> str:
    value = row["ratio"]
    return f"{value:,.{2 if value < 3 else 1 if value < 30 else 0}f}x"


def table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def race_line(row: Row) -> list[str]:
    cells = [duration(row["peer_seconds"]), duration(row["seconds"])]
    for at, side in enumerate(("peer_", "")):
        if "peak_bytes" in row:
            cells[at] += f", {row[f'{side}peak_bytes'] >> 20:,} MiB"
        if "nodes" in row:
            cells[at] += f", {row[f'{side}nodes']:,} nodes left"
    return [row["label"], row["peer"], *cells, f"**{ratio(row)}**"]


def race_table(races: list[Row]) -> str:
    lines = []
    for module, title in SECTIONS.items():
        lines.append([f"**{title}**", "", "", "", ""])
        lines += [race_line(row) for row in races if row["module"] == module]
    return table(["Work", "Peer", "Peer takes", "fastfx takes", "Ratio"], lines)


def scaling_table(curves: dict[str, list[Row]]) -> str:
    lines = []
    for shape, points in curves.items():
        *_, smaller, larger = points
        cells = [f"{duration(p['seconds'])}, {p['peak_bytes'] >> 20:,} MiB" for p in points]
        growth = [f"{larger[key] / smaller[key]:.1f}x" for key in ("seconds", "peak_bytes")]
        lines.append([shape, *cells, ", ".join(growth)])
    sizes = [f"{point['size']:,} nodes" for point in next(iter(curves.values()))]
    return table(["Shape", *sizes, "Last step: time, memory"], lines)


def setting(results: dict[str, Any]) -> str:
    machine = results["machine_info"]
    packages = ", ".join(f"{name} {version(name)}" for name in PACKAGES)
    return (
        f"{machine['cpu']['brand_raw']}, {machine['cpu']['count']} cores, {machine['system']}; "
        f"Python {machine['python_version']}, {packages}."
    )


def rewrite(page: Path, **blocks: str) -> None:
    text = page.read_text("utf-8")
    for name, block in blocks.items():
        before, _, after = re.split(f"<!-- /?{name} -->", text)
        text = f"{before}<!-- {name} -->\n{block}\n<!-- /{name} -->{after}"
    page.write_text(text, "utf-8")


def main(path: Path) -> None:
    results = json.loads(path.read_text("utf-8"))
    races, curves = [], defaultdict(list)
    for benchmark in results["benchmarks"]:
        row = benchmark["extra_info"]
        if "stages" in row:
            curves[row["shape"].replace("_", " ")].append(
                row | {"seconds": sum(row["stages"].values())}
            )
        else:
            module = Path(benchmark["fullname"].partition("::")[0]).stem
            races.append(row | {"module": module, "ratio": row["peer_seconds"] / row["seconds"]})

    def closest(label: str) -> Row:
        return min((row for row in races if row["label"] == label), key=lambda row: row["ratio"])

    def summary(rows: list[Row]) -> str:
        lines = [[row["label"], row["peer"], f"**{ratio(row)}**"] for row in rows]
        return table(["Work", "Against", "Times as fast"], lines)

    headlines, synthetic = (list(map(closest, each)) for each in (HEADLINES, SYNTHETIC_HEADLINES))
    rewrite(ROOT / "README.md", headlines=summary(headlines), synthetic=summary(synthetic))
    rewrite(
        ROOT / "docs/benchmarks.md",
        setting=setting(results),
        races=race_table(races),
        scaling=scaling_table(curves),
    )
    bars = [(f"{row['label']} ({row['peer']})", row["ratio"], ratio(row)) for row in headlines]
    draw(bars, curves, ROOT / "docs/benchmarks.png")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
