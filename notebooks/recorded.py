"""The measurements that ship with the project, as data frames. Each is read from the one place that states it."""

import io
import json
import re
from pathlib import Path

import pandas as pd

ROOT = Path(__file__).resolve().parents[1]
_PERFORMANCE = ROOT / "docs/performance.md"


def attention(name: str) -> pd.DataFrame:
    """The set `prefill` or `training` of docs/performance.md, with each shape's sizes and the `device`."""
    page = _PERFORMANCE.read_text(encoding="utf-8")
    table = _table(f"`{name}`", page)
    table = table.rename(columns={"Shape": "name", "TFLOP/s": "tflop_per_s", "vs cuDNN": "vs_cudnn"})
    shapes = pd.read_csv(ROOT / "jaxattn/tools/bench/attention_shapes.csv").query("set == @name")
    table = table[["name", "tflop_per_s", "vs_cudnn"]].merge(shapes, how="left", on="name", validate="1:1")
    return table.assign(device=_find(r"\*\*(NVIDIA .+?)\*\*", page))


def copy_gb_per_s() -> float:
    """The bandwidth of a large copy, on the card of `attention`."""
    page = _PERFORMANCE.read_text(encoding="utf-8")
    return float(_find(r"reaches\s+([\d,]+)\s+GB/s", page).replace(",", ""))


def gemm() -> pd.DataFrame:
    """The shipped table's plain bfloat16 products, with the columns of a `jaxattn.tune` report."""
    table = json.loads((ROOT / "jaxattn/configs/tuned/sm90-132.json").read_bytes())
    return pd.DataFrame(
        {
            **{size: entry["problem"][size] for size in "mnk"},
            "winner": entry["config"]["kernel"] if entry["use"] == "config" else "xla",
            "microseconds": entry["us"],
            "xla_microseconds": entry["xla_us"],
            "device": table["setups"][entry["setup"]]["card"],
        }
        for entry in table["entries"]
        if entry["op"] == "gemm" and entry["problem"].keys() == {"m", "n", "k", "dtype"}
    )


def experts() -> pd.DataFrame:
    """The time of `moe` in training against the share of tokens that choose one expert, from docs/experts.md."""
    page = (ROOT / "docs/experts.md").read_text(encoding="utf-8")
    table = _table("Training", page).assign(Even=1.0)
    shares = {"Even": 0, "Half to one expert": 0.5, "All to one expert": 1}
    rows = table.melt("Layer", list(shares), "share", "speed").rename(columns={"Layer": "name"})
    return rows.assign(share=rows.share.map(shares), device=_find(r"(NVIDIA H\d+)", page))


def _table(heading: str, page: str) -> pd.DataFrame:
    text = _find(rf"^#+ {heading}\n(?s:.*?)((?:^\|.*\n)+)", page)
    cells = re.sub(r" *\| *", "|", re.sub(r"^\|[-:|]+\n", "", text, flags=re.MULTILINE))
    return pd.read_csv(io.StringIO(cells), sep="|", thousands=",")


def _find(pattern: str, page: str) -> str:
    if not (match := re.search(pattern, page, re.MULTILINE)):
        raise ValueError(f"the page no longer has a passage like {pattern}")
    return match[1]
