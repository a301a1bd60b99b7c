"""Draw the chart of docs/performance.md from the output of `compare.py --json`."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt

from stepfuse.bench.races import USUAL_MODELS

ROWS = ("Adadelta", "NAdam", "LARS", "RAdam", "RMSprop", "AdamW", "SGD", "clip + AdamW + EMA")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--image", type=Path, default=Path("docs/images/speed.png"))
    options = parser.parse_args()
    speedups = {
        (row["work"], row["model"]): row["speedup"] for row in json.loads(options.results.read_text())["results"]
    }
    figure, panels = plt.subplots(
        1, len(USUAL_MODELS), figsize=(9, 3.2), sharex=True, sharey=True, layout="constrained"
    )
    for panel, model in zip(panels, USUAL_MODELS, strict=True):
        bars = panel.barh(ROWS[::-1], [speedups[work, model] for work in ROWS[::-1]], color="#3b7dd8")
        panel.bar_label(bars, fmt="{:.1f}x", padding=2)
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set(title=model, xticks=[])
        panel.margins(x=0.3)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle("Speed of a step on a CPU, over the fastest eager or fused peer")
    figure.savefig(options.image, dpi=110)


if __name__ == "__main__":
    main()
