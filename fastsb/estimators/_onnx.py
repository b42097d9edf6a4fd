"""An estimator as one ONNX graph, from the table's values to the prediction's uncertainty."""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from scipy import special
from torch import Tensor, nn

from fastsb._metrics import LEVEL
from fastsb._types import JsonObject
from fastsb.estimators._predictor import Predictor, RegressionOutputs, RegressionPredictor
from fastsb.estimators._shapes import Shape
from fastsb.estimators._torch_settings import on_cpu
from fastsb.io import open_session, trace_to_onnx
from fastsb.tabular import Column

if TYPE_CHECKING:
    from fastsb.estimators import SBClassifier, SBRegressor

    Estimator = SBClassifier | SBRegressor

_PERCENTILES = np.arange(1, 100) / 100
_ROWS, _CHECKED_ROWS, _TOLERANCE = "fastsb_rows", 32, 1e-3
_TABLE_LEVELS = 2048
_OF_MEANS = "mean", "std", "model_std", "noise_std", "lower", "upper"
_OF_CLASSES = "probabilities", "model_entropy", "noise_entropy"


class _QuantileTable(nn.Module):
    """A shape's quantile function, which is read between its values at many levels."""

    levels: Tensor
    values: Tensor

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        levels = special.expit(
            np.linspace(-16, 16, _TABLE_LEVELS - len(shape_levels := getattr(shape, "levels", ())))
        )
        levels = np.sort(np.r_[levels, shape_levels])
        self.register_buffer("levels", torch.from_numpy(levels))
        self.register_buffer("values", torch.from_numpy(shape.ppf(levels)))

    def forward(self, q: Tensor) -> Tensor:
        at = torch.zeros_like(q).long()
        for step in (1 << bit for bit in reversed(range(_TABLE_LEVELS.bit_length() - 1))):
            at = at + step * (self.levels[at + step] <= q).long()
        at = at.clamp(max=_TABLE_LEVELS - 2)
        share = ((q - self.levels[at]) / (self.levels[at + 1] - self.levels[at])).clamp(0, 1)
        return self.values[at] + share * (self.values[at + 1] - self.values[at])


def _has_one_shape(predictor: RegressionPredictor) -> bool:
    """Return whether every row's distribution is the same but for its mean and its width."""
    bins = predictor.target_model.bins
    return predictor.target_model.remote is None and not (bins and bins.in_use)


class _RegressionGraph(nn.Module):
    """Computes the quantiles of `PredictiveDistribution` with operations that ONNX has."""

    def __init__(self, predictor: RegressionPredictor) -> None:
        super().__init__()
        self.predictor, self.has_one_shape = predictor, _has_one_shape(predictor)
        self.names = _OF_MEANS + ("percentiles",) * (not self.has_one_shape)
        self.levels = [
            (1 - LEVEL) / 2,
            (1 + LEVEL) / 2,
            LEVEL,
            *_PERCENTILES.tolist() * (not self.has_one_shape),
        ]
        self.errors, bins = (
            predictor.shape.ppf(np.array(self.levels)).tolist(),
            predictor.target_model.bins,
        )
        self.shape = (
            None if predictor.target_model.remote is None else _QuantileTable(predictor.shape)
        )
        self.marginal = _QuantileTable(bins.marginal) if bins and bins.in_use else None
        self.bin_levels = bins.levels.tolist() if bins else []

    def _of_bins(self, probabilities: Tensor, q: Tensor) -> Tensor:
        reached, levels = probabilities.cumsum(1), q.new_tensor(self.bin_levels)
        bins = (reached[:, None, :-1] < q[..., None]).long().sum(2)
        within = 1 - (reached.gather(1, bins) - q) / probabilities.gather(1, bins).clamp(min=1e-30)
        assert self.marginal is not None
        return self.marginal(levels[bins] + within.clamp(0, 1) * (levels[bins + 1] - levels[bins]))

    def _quantiles(self, outputs: RegressionOutputs) -> Tensor:
        remote, share = self.predictor.target_model.remote, outputs.remote_share[:, None]
        level = q = outputs.mean.new_tensor(self.levels) + 0 * share
        if remote is not None:
            below = share * remote.share_below
            level = ((q - below) / (1 - share).clamp(min=1e-16)).clamp(0, 1)
        errors = q.new_tensor(self.errors) if self.shape is None else self.shape(level)
        values = outputs.location[:, None] + outputs.scale[:, None] * errors
        if self.marginal is not None:
            values = torch.where(
                outputs.is_binned[:, None] > 0, self._of_bins(outputs.probabilities, level), values
            )
        values = values.maximum(outputs.low[:, None]).minimum(outputs.high[:, None])
        if remote is None:
            return values
        for side, (beyond, total) in enumerate(((q, below), (1 - q, share - below))):
            centre, median = q.new_tensor(
                [remote.centre, (2 * side - 1) * float(remote.medians[side])]
            )
            odds = ((total - beyond) / beyond).clamp(min=0) ** float(remote.spreads[side])
            values = torch.where(beyond < total, centre + median * odds, values)
        low, high = q.new_tensor(self.predictor.target_range[:2])
        return values.maximum(low).minimum(high)

    def forward(self, x: Tensor) -> list[Tensor]:
        quantiles = self._quantiles(own := self.predictor(x))
        lower, upper, percentiles = quantiles[:, 0], quantiles[:, 1], quantiles[:, 3:]
        if self.predictor.target_range.whole:
            upper = torch.where((own.is_binned > 0) & (lower <= own.low), quantiles[:, 2], upper)
            middle = (own.location.maximum(lower).minimum(upper) + 0.5).floor()
            lower, upper = (-(-lower).floor()).minimum(middle), upper.floor().maximum(middle)
            percentiles = (percentiles + 0.5).floor()
        unit = x.new_tensor(self.predictor.scale)
        std = unit * ((own.model_std / unit).square() + (own.noise_std / unit).square()).sqrt()
        outputs = [own.mean, std, own.model_std, own.noise_std, lower, upper, percentiles]
        return outputs[: len(self.names)]


class _Outputs(nn.Module):
    """Joins the outputs of the predictors of several targets."""

    def __init__(self, predictors: list[Predictor]) -> None:
        super().__init__()
        parts = [
            _RegressionGraph(p) if isinstance(p, RegressionPredictor) else p for p in predictors
        ]
        self.parts = nn.ModuleList(parts)
        self.names = [p.names if isinstance(p, _RegressionGraph) else _OF_CLASSES for p in parts]

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        return tuple(out for part in self.parts for out in part(x))


def _metadata(estimator: "Estimator") -> JsonObject:
    """Return the metadata that a reader needs to turn the outputs into labels, sets and
    quantiles.
    """
    predictor, metadata = estimator._predictor, {}
    if isinstance(predictor, RegressionPredictor):
        if _has_one_shape(predictor):
            metadata["percentiles"] = predictor.shape.ppf(_PERCENTILES).tolist()
        metadata["target_range"] = [
            None if np.isinf(end) else end for end in predictor.target_range
        ]
    else:
        metadata["classes"] = estimator.classes_.tolist()
        if predictor.conformal_scores:
            metadata["set_thresholds"] = [*map(estimator._set_threshold, _PERCENTILES)]
        if predictor.class_scores:
            metadata["class_thresholds"] = [
                estimator._set_threshold(p, per_class=True) for p in _PERCENTILES
            ]
    if hasattr(estimator, "feature_importances_"):
        metadata["feature_importances"] = estimator.feature_importances_.tolist()
    return metadata


def _check_outputs(
    names: Sequence[str],
    graph_outputs: list[np.ndarray],
    expected: Sequence[Tensor],
    predictor: Predictor,
) -> None:
    tolerance = _TOLERANCE * max(getattr(predictor, "scale", 1.0), float(expected[1].max()))
    whole = isinstance(predictor, RegressionPredictor) and predictor.target_range.whole
    for name, got, want in zip(names, graph_outputs, expected, strict=True):
        rounded = whole and name in (
            "lower",
            "upper",
            "percentiles",
        )  # Rounding in the last bit may flip those values.
        if not np.allclose(got, want, rtol=1e-12, atol=tolerance + rounded):
            raise RuntimeError(
                f"onnxruntime's {name} differs from the estimator's by "
                f"{np.abs(got - want.numpy()).max():g}, so nothing was written; upgrade onnxruntime"
            )


def _example(predictor: Predictor, columns: Sequence[Column]) -> np.ndarray:
    """Return rows around the training data's centre, with every kind of blank and unknown level."""
    encoder, generator = predictor.encoder, np.random.default_rng(0)
    codes = [generator.integers(len(c.levels) + 1, size=_CHECKED_ROWS) for c in columns]
    x = np.column_stack(codes).astype(np.float64)
    for i, centre, scale in zip(
        encoder.layout.numbers, encoder.centre, encoder.scale, strict=False
    ):
        x[:, i] = generator.normal(centre, scale if scale.isfinite() else 1, _CHECKED_ROWS)
        x[i % _CHECKED_ROWS, i] = np.nan
    return x


def _constant(name: str, values: list[int]) -> onnx.NodeProto:
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(np.array(values)))


def _from_matrix(columns: Sequence[Column], x: np.ndarray) -> tuple[list, list, dict]:
    """Return the nodes and the inputs that come before the traced graph, and `x` as their feed."""
    used = [i for i, column in enumerate(columns) if column.used]
    whole = np.zeros((len(x), len(columns)))
    whole[:, used] = x
    select = helper.make_node("Gather", ["input", f"{_ROWS}_used"], [_ROWS], axis=1)
    matrix = helper.make_tensor_value_info("input", TensorProto.DOUBLE, ["batch", len(columns)])
    return [_constant(f"{_ROWS}_used", used), select], [matrix], {"input": whole}


def _from_columns(
    columns: Sequence[Column], x: np.ndarray, taken: set[str]
) -> tuple[list, list, dict]:
    """Do as `_from_matrix` does, with one input for each column."""
    nodes, inputs, feed = [_constant(f"{_ROWS}_axis", [1])], [], dict[str, np.ndarray]()
    for i, column in enumerate(columns):
        name, step = column.name or "unnamed", f"{_ROWS}_{i}"
        while name in taken or name in feed or name.startswith(_ROWS):
            name = f"input_{name}"
        source, kind, feed[name] = name, TensorProto.DOUBLE, x[:, i].copy()
        if column.levels:
            levels, source, kind = column.levels, f"{step}_value", TensorProto.STRING
            codes = {"keys_strings": levels, "values_int64s": range(1, len(levels) + 1)}
            options: JsonObject = {**codes, "default_int64": 0, "domain": "ai.onnx.ml"}
            nodes.append(helper.make_node("LabelEncoder", [name], [f"{step}_code"], **options))
            nodes.append(
                helper.make_node("Cast", [f"{step}_code"], [source], to=TensorProto.DOUBLE)
            )
            feed[name] = np.array([max(levels) + "?", *levels], object)[x[:, i].astype(int)]
        nodes.append(helper.make_node("Unsqueeze", [source, f"{_ROWS}_axis"], [step]))
        inputs.append(helper.make_tensor_value_info(name, kind, ["batch"]))
    parts = [f"{_ROWS}_{i}" for i in range(len(columns))]
    return [*nodes, helper.make_node("Concat", parts, [_ROWS], axis=1)], inputs, feed


def _rename(graph: onnx.GraphProto, outputs: Sequence[str]) -> None:
    """Prefix the graph's inner names.

    The exporter calls its values "view", "mean" and so on, which a column or an output may be
    called too.
    """
    outer = {old.name: new for old, new in zip(graph.output, outputs, strict=True)}
    outer |= {"": "", _ROWS: _ROWS}
    for part in (*graph.initializer, *graph.value_info, *graph.output):
        part.name = outer.get(part.name, f"{_ROWS}/{part.name}")
    for names in (names for node in graph.node for names in (node.input, node.output)):
        names[:] = [outer.get(name, f"{_ROWS}/{name}") for name in names]


def export_estimator(estimator: "Estimator") -> bytes:
    if not (used := [column for column in estimator.columns_ if column.used]):
        raise ValueError("the estimator must use a column to be exported, and ignores them all")
    singles = getattr(estimator, "estimators_", [estimator])
    prefixes = [f"{single.target_.name}_" * (len(singles) > 1) for single in singles]
    model, x = (
        _Outputs([single._predictor for single in singles]).eval(),
        _example(singles[0]._predictor, used),
    )
    names = [
        prefix + kind for prefix, kinds in zip(prefixes, model.names, strict=True) for kind in kinds
    ]
    with on_cpu():
        expected = model(torch.from_numpy(x))
        outputs = [f"{_ROWS}_{name}" for name in names]
        proto = trace_to_onnx(model, torch.from_numpy(x), _ROWS, outputs)
    graph = proto.graph
    _rename(graph, names)
    if hasattr(estimator, "feature_names_in_") or any(column.levels for column in used):
        nodes, inputs, feed = _from_columns(used, x, {*names})
    else:
        nodes, inputs, feed = _from_matrix(estimator.columns_, x)
    for node in reversed(nodes):
        graph.node.insert(0, node)
    graph.ClearField("input")
    graph.input.extend(inputs)
    if any(column.levels for column in used):
        proto.opset_import.append(helper.make_opsetid("ai.onnx.ml", 2))
    metadata = zip(prefixes, map(_metadata, singles), strict=True)
    helper.set_model_props(
        proto,
        {prefix + key: json.dumps(v) for prefix, entries in metadata for key, v in entries.items()},
    )
    onnx.checker.check_model(proto)
    data = proto.SerializeToString()
    graph_outputs = open_session(data).run(None, feed)
    start = 0
    for single, kinds in zip(singles, model.names, strict=True):
        its = slice(start, start := start + len(kinds))
        _check_outputs(kinds, graph_outputs[its], expected[its], single._predictor)
    return data
