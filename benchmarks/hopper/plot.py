"""Draws the ratios that `python -m benchmarks.hopper --json` wrote: python -m benchmarks.hopper.plot IN OUT.svg"""

import json
import sys
from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure
from matplotlib.ticker import ScalarFormatter

MARKERS = {"mxfp4 x mxfp4": "o", "bf16 x mxfp4": "s", "mxfp8 x mxfp4": "^", "mxfp8 x mxfp8": "v", "no scales": "D"}


def job_of(row):
    return " x ".join(row["kinds"]) if row["kinds"][1].startswith("mx") else "no scales"


def main(figures, picture):
    rows = [row for suite in json.loads(Path(figures).read_text()).values() for row in suite if not row["spread"]]
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    axes.axhline(1, color="grey", linewidth=1)
    for job, marker in MARKERS.items():
        points = [(row["shape"][0], row["ratio"]) for row in rows if job_of(row) == job]
        if points:
            axes.scatter(*zip(*points, strict=True), marker=marker, label=job, alpha=0.75)
    axes.set(xscale="log", xlabel="M", ylabel="best peer's time / Roller's time", ylim=(0.8, 2.4))
    axes.xaxis.set_major_formatter(ScalarFormatter())
    axes.legend(loc="upper left", frameon=False)
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "roller"}):
        figure.savefig(picture, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
