"""Figure 17: the feature maps of the last layer, and how many of them each method uses."""

import base64

import numpy as np
from matplotlib.figure import Figure

from fastsb.experiments.findings._comparisons import TITLES, Group
from fastsb.experiments.findings._content import Outcome
from fastsb.experiments.findings._published import NAMES
from fastsb.experiments.findings._statistics import all_hold, cell, exceeds, means
from fastsb.models import DROPOUTS

CLAIM = "E.8", "The method's last layer uses fewer feature maps than those of the dropouts."


def outcome(group: Group) -> Outcome:
    ours, methods = group["adaptive"], ("adaptive", *DROPOUTS)
    fewer, _ = all_hold([exceeds(group[method], ours, "last_maps") for method in DROPOUTS])
    last, whole = (
        ", ".join(f"{NAMES[method]} {cell(group[method], key, 0)}" for method in methods)
        for key in ("last_maps", "all_maps")
    )
    adaptive_maps, others = (
        means([group[m] for m in compared], "last_maps", 0) for compared in (["adaptive"], DROPOUTS)
    )
    return Outcome(
        fewer, f"{last}. In all the layers: {whole}.", f"{adaptive_maps} against {others}"
    )


def figure(groups: dict[str, Group]) -> Figure | None:
    rows = [
        (f"{TITLES.get(name, name)}\n{NAMES[method]}", run["maps"])
        for name, group in groups.items()
        for method, runs in group.items()
        for run in runs.values()
        if "maps" in run
    ]
    if not rows:
        return None
    drawing = Figure(figsize=(12, 0.1 + 0.85 * len(rows)), layout="compressed")
    strips = []
    for _, stored in rows:
        maps = np.frombuffer(base64.b64decode(stored["bytes"]), np.uint8)
        maps = maps.reshape(-1, stored["side"], stored["side"]).astype(float)
        strips.append(np.hstack([*np.pad(maps, ((0, 0), (0, 0), (0, 1)), constant_values=np.nan)]))
    longest = max(strip.shape[1] / len(strip) for strip in strips)
    for i, ((label, _), strip) in enumerate(zip(rows, strips, strict=True)):
        axes = drawing.add_subplot(len(rows), 1, i + 1, frame_on=False, xticks=[], yticks=[])
        axes.imshow(strip, "viridis", vmin=0, vmax=255, interpolation="none")
        axes.set_xlim(-0.5, longest * len(strip))
        axes.set_ylabel(label, rotation=0, ha="right", va="center")
    return drawing
