"""Draws time against waste as SVG, from the figures that `run.py --json` wrote."""

import argparse
import json
from pathlib import Path

from matplotlib import pyplot


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", type=Path)
    parser.add_argument("picture", type=Path)
    arguments = parser.parse_args()
    tables = json.loads(arguments.figures.read_text())
    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(9, 4), layout="constrained")
    names = ("Mila", "RMM pool", "PyTorch", "PyTorch expandable", "PyTorch async", "cudaMallocAsync")
    for name, marker in zip(names, "osD^vP", strict=True):
        waste, time = ([row[name] for row in tables[table].values()] for table in ("waste, %", "warm pair, ns"))
        axes.scatter(waste, time, label=name.replace("Mila", "MilaCompute"), marker=marker)
    axes.set(xscale="log", yscale="log", xlabel="memory wasted, %", ylabel="allocate and free, ns")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center", frameon=False, title="one point a model")
    figure.savefig(arguments.picture, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))


if __name__ == "__main__":
    main()
