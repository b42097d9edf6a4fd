"""What compression or export did to a model, and how that is printed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tabulate import tabulate
from torch import nn

from fastsb._structure import weights_of
from fastsb.io._floats import format_of


@dataclass(frozen=True)
class Measurements:
    """One model, measured.

    Attributes:
        error: The share of wrong classes or labels, the RMSE of a regression, the loss of a
            likelihood of your own, or your metric. It is None with nothing to score.
        ece: The expected calibration error of a classifier, over 15 bins.
        weights: The number of weights in its matrices and filters, with tied ones counted once and
            lookup tables left out; after compression, those that are not zero.
        bytes: The size of its file.
        latency: Median milliseconds on the CPU, for each batch size that was timed.
        flops: The FLOPs of its products, convolutions and attention for one row, with zeros
            counted; two for each multiply-add. None where they were not counted.
    """

    error: float | None
    ece: float | None
    weights: int
    bytes: int
    latency: dict[int, float]
    flops: int | None = None


@dataclass(frozen=True)
class LayerReport:
    """The size of one weight tensor.

    `bits` adds up the sign, the exponent's bits and `precision`.
    """

    shape: tuple[int, ...]
    weights: int
    bits: int
    precision: int


def describe_layers(model: nn.Module) -> tuple[LayerReport, ...]:
    layers = []
    for weight, layer in weights_of(model).items():
        form = format_of(layer)
        bits = (32, 23) if form is None else (form.bits, form.precision)
        layers.append(LayerReport(tuple(weight.shape), int(weight.count_nonzero()), *bits))
    return tuple(layers)


def _table(rows: Sequence[Sequence[str]]) -> str:
    return tabulate(
        rows, tablefmt="plain", disable_numparse=True, stralign="right", colalign=["left"]
    )


@dataclass(frozen=True)
class Report:
    """A model before and after; print it.

    Attributes:
        before: For `compress`, the unpruned predictor in float32, without its posterior.
        after: Measured on the model that the new file's bytes load as.
        layers: The linear and convolutional layers that are left.
        threshold: Gates and units that scored below this were removed.
        error_name: What the errors are: "error", "RMSE", "loss" or "metric".
        gateable_flops: The share of the original's FLOPs that had gates, if it was converted.
        drift: For a model with several outputs, the largest change of any but the scored one, as
            its mean square over that output's variance.
        distance: After `calibration`, how far the outputs are from the original's on rows that the
            refit did not see. It is their mean squared change over their variance, or for a
            language model the KL divergence for each token.
    """

    before: Measurements
    after: Measurements
    layers: tuple[LayerReport, ...]
    threshold: float | None = None
    error_name: str | None = None
    gateable_flops: float | None = None
    drift: float | None = None
    distance: float | None = None

    @property
    def weights_kept(self) -> float:
        """Return r_W, the share of the weights that is kept."""
        return self.after.weights / max(self.before.weights, 1)

    @property
    def flops_kept(self) -> float | None:
        """Return the share of the FLOPs that is kept, or None if they were not counted."""
        old, new = self.before.flops, self.after.flops
        return None if old is None or new is None else new / max(old, 1)

    def __str__(self) -> str:
        before, after = self.before, self.after
        rows = [["", "before", "after", ""]]

        def add(
            label: str, read: Callable[[Measurements], object], form: str, note: str = ""
        ) -> None:
            if read(before) is not None and read(after) is not None:
                rows.append([label, form.format(read(before)), form.format(read(after)), note])

        def gain(old: float, new: float, better: str, worse: str) -> str:
            return f"{old / new:.1f}x {better}" if old >= new else f"{new / old:.1f}x {worse}"

        name = self.error_name or ("RMSE" if before.ece is None else "error")
        add(name, lambda m: m.error, "{:.2%}" if name == "error" else "{:.4g}")
        add("ECE", lambda m: m.ece, "{:.2%}")
        add("weights", lambda m: m.weights, "{:,}", f"r_W {self.weights_kept:.2%}")
        gateable = "" if self.gateable_flops is None else f", {self.gateable_flops:.0%} had gates"
        add("FLOPs", lambda m: m.flops, "{:,}", f"{self.flops_kept or 0:.2%} kept{gateable}")
        add(
            "bytes", lambda m: m.bytes, "{:,}", gain(before.bytes, after.bytes, "smaller", "larger")
        )
        for size, old in before.latency.items():
            times = old, after.latency[size]
            cells = [f"{ms:.3f} ms" for ms in times]
            rows.append([f"latency, batch {size}", *cells, gain(*times, "faster", "slower")])
        layers = [["layer", "shape", "weights", "bits", "precision"]]
        for i, layer in enumerate(self.layers, 1):
            numbers = (f"{n:,}" for n in (layer.weights, layer.bits, layer.precision))
            layers.append([str(i), " x ".join(map(str, layer.shape)), *numbers])
        parts = [_table(rows), _table(layers)] if self.layers else [_table(rows)]
        if self.distance is not None:
            parts.append(f"distance from the original, on held-out rows: {self.distance:.3g}")
        if self.drift is not None:
            parts.append(f"the other outputs moved by {self.drift:.2%} of their variance")
        parts += [] if self.threshold is None else [f"threshold {self.threshold:.4g}"]
        return "\n\n".join(parts)


# Pickles name these classes by their public home.
Measurements.__module__ = LayerReport.__module__ = Report.__module__ = "fastsb.compression"


class PortableReport(Report):
    """The report of a model that runs without fastsb.

    A pickle of that model holds only the report's text.
    """

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str(self),)

    def __deepcopy__(self, memo: object) -> "PortableReport":
        return self
