"""Draw the figures of `benchmarks.speed --json`: `python -m benchmarks.plot FIGURES PICTURE`."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

COLOURS = {"ortgrad": "#1f77b4", "TrainStep": "#2ca02c", "torch.compile": "#aaaaaa"}


def main(figures: str, picture: str) -> None:
    results = json.loads(Path(figures).read_text())
    size = 10, 1 + len(results) / 2
    figure, panels = plt.subplots(1, 2, figsize=size, sharey=True, layout="constrained")
    for panel, label in zip(panels, ("forward + backward", "with AdamW"), strict=True):
        ratios = [result[label][1] for result in results.values()]
        engines = [engine for engine in COLOURS if engine in ratios[0]]
        for i, engine in enumerate(engines):
            rows = np.arange(len(results)) + 0.27 * (i - (len(engines) - 1) / 2)
            widths = [ratio[engine] for ratio in ratios]
            bars = panel.barh(rows, widths, 0.26, color=COLOURS[engine], label=engine)
            panel.bar_label(bars, fmt="%.1f", padding=2, fontsize=8)
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set(title=label, xlabel="speed as a multiple of eager's")
        panel.margins(x=0.08)
    panels[0].set_yticks(range(len(results)), list(results))
    panels[0].invert_yaxis()
    panels[1].legend(loc="lower right", frameon=False)
    figure.savefig(picture, dpi=100)


if __name__ == "__main__":
    main(*sys.argv[1:])
