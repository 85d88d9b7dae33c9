"""Draws the README's chart from the tables in docs/performance.md. `make chart` runs it."""

import sys

import matplotlib.pyplot as plt
from matplotlib.figure import Figure

import recorded

OURS, PEER = "#1f6fb2", "#b4b9c0"


def draw() -> Figure:
    figure, panels = plt.subplots(2, figsize=(10, 5.6), sharey=True, layout="constrained")
    sets = {"prefill": "Attention forward, float16", "training": "Forward + backward, bfloat16"}
    for panel, (name, title) in zip(panels, sets.items(), strict=True):
        table = recorded.attention(name).sort_values("tflop_per_s")
        places = range(len(table))
        panel.bar([x - 0.2 for x in places], table.tflop_per_s / table.vs_cudnn, 0.4, color=PEER, label="cuDNN")
        bars = panel.bar([x + 0.2 for x in places], table.tflop_per_s, 0.4, color=OURS, label="jaxattn")
        panel.bar_label(bars, table.vs_cudnn.map("{:.2f}\N{MULTIPLICATION SIGN}".format), fontsize=7, padding=2)
        panel.set_xticks(places, table.name, fontsize=7, rotation=30, ha="right", rotation_mode="anchor")
        panel.set_title(f"{title}, on an {table.device.iloc[0]}", fontsize=10)
        panel.set_ylabel("TFLOP/s")
        panel.spines[["top", "right"]].set_visible(False)
        panel.margins(x=0.01, y=0.1)
    panels[0].legend(frameon=False, loc="upper left", fontsize=9, ncols=2)
    return figure


if __name__ == "__main__":
    # The same figures give the same file, and its text stays text.
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "jaxattn"})
    draw().savefig(sys.argv[1], metadata={"Date": None, "Creator": None})
