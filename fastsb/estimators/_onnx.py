"""An estimator as one ONNX graph, from the table's values to the prediction's uncertainty."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor, nn

from fastsb._metrics import LEVEL
from fastsb.estimators._predictor import Predictor, RegressionPredictor
from fastsb.estimators._torch_settings import on_cpu
from fastsb.io import open_session, trace_to_onnx
from fastsb.tabular import Column

_PERCENTILES = np.arange(1, 100) / 100
_ROWS, _CHECKED_ROWS, _TOLERANCE = "fastsb_rows", 32, 1e-3
_OF_MEANS = "mean", "std", "model_std", "noise_std", "lower", "upper"
_OF_CLASSES = "probabilities", "model_entropy", "noise_entropy"


def _with_interval(predictor: RegressionPredictor, x: Tensor, tails: list[float]) -> list[Tensor]:
    """As `PredictiveDistribution.interval`."""
    mean, model, noise = predictor(x, predictor.networks())
    std, (low, high) = (
        (model.square() + noise.square()).sqrt(),
        x.new_tensor(predictor.target_range[:2]),
    )
    lower, upper = ((mean + tail * std).maximum(low).minimum(high) for tail in tails)
    if predictor.target_range.whole:
        nearest = (mean + 0.5).floor()
        lower, upper = (-(-lower).floor()).minimum(nearest), upper.floor().maximum(nearest)
    return [mean, std, model, noise, lower, upper]


class _Outputs(nn.Module):
    """Of one predictor for each target."""

    def __init__(self, predictors: list[Predictor]) -> None:
        super().__init__()
        self.predictors: Any = nn.ModuleList(predictors)
        regressions = (p for p in predictors if isinstance(p, RegressionPredictor))
        self.tails = [p.calibration.shape.interval(LEVEL).tolist() for p in regressions]

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        if not self.tails:
            return tuple(out for p in self.predictors for out in p(x, p.networks()))
        each = zip(self.predictors, self.tails, strict=True)
        return tuple(
            out for predictor, tails in each for out in _with_interval(predictor, x, tails)
        )


def _metadata(estimator: Any) -> dict[str, Any]:
    """What turns the outputs into labels, sets and quantiles."""
    predictor, found = estimator._predictor, {}
    if isinstance(predictor, RegressionPredictor):
        found["percentiles"] = predictor.calibration.shape.ppf(_PERCENTILES).tolist()
        found["target_range"] = [
            None if np.isinf(each) else each for each in predictor.target_range
        ]
    else:
        found["classes"] = estimator.classes_.tolist()
        if predictor.conformal_scores:
            found["set_thresholds"] = [*map(estimator._set_threshold, _PERCENTILES)]
    if hasattr(estimator, "feature_importances_"):
        found["feature_importances"] = estimator.feature_importances_.tolist()
    return found


def _check_outputs(
    names: Sequence[str], found: list[np.ndarray], expected: Sequence[Tensor], predictor: Any
) -> None:
    tolerance = _TOLERANCE * max(getattr(predictor, "scale", 1.0), float(expected[1].max()))
    whole = isinstance(predictor, RegressionPredictor) and predictor.target_range.whole
    for name, got, want in zip(names, found, expected, strict=True):
        rounded = whole and name in ("lower", "upper")  # the last bit may tip those over
        if not np.allclose(got, want, rtol=1e-12, atol=tolerance + rounded):
            raise RuntimeError(
                f"onnxruntime's {name} differs from the estimator's by "
                f"{np.abs(got - want.numpy()).max():g}, so nothing was written; upgrade onnxruntime"
            )


def _example(predictor: Predictor, columns: Sequence[Column]) -> np.ndarray:
    """Rows around the training data's centre, with every kind of blank and unknown level."""
    encoder, generator = predictor.encoder, np.random.default_rng(0)
    codes = [generator.integers(len(c.levels) + 1, size=_CHECKED_ROWS) for c in columns]
    x = np.column_stack(codes).astype(np.float64)
    for i, centre, scale in zip(
        encoder.layout.numbers, encoder.centre, encoder.scale, strict=False
    ):
        x[:, i] = generator.normal(centre, scale if scale.isfinite() else 1, _CHECKED_ROWS)
        x[i % _CHECKED_ROWS, i] = np.nan
    return x


def _constant(name: str, values: list[int]) -> Any:
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(np.array(values)))


def _from_matrix(columns: Sequence[Column], x: np.ndarray) -> tuple[list, list, dict]:
    """The nodes and the inputs that come before the traced graph, and `x` as their feed."""
    used = [i for i, column in enumerate(columns) if column.used]
    whole = np.zeros((len(x), len(columns)))
    whole[:, used] = x
    select = helper.make_node("Gather", ["input", f"{_ROWS}_used"], [_ROWS], axis=1)
    matrix = helper.make_tensor_value_info("input", TensorProto.DOUBLE, ["batch", len(columns)])
    return [_constant(f"{_ROWS}_used", used), select], [matrix], {"input": whole}


def _from_columns(
    columns: Sequence[Column], x: np.ndarray, taken: set[str]
) -> tuple[list, list, dict]:
    """Likewise, with an input for each column."""
    nodes, inputs, feed = [_constant(f"{_ROWS}_axis", [1])], [], dict[str, np.ndarray]()
    for i, column in enumerate(columns):
        name, step = column.name or "unnamed", f"{_ROWS}_{i}"
        while name in taken or name in feed or name.startswith(_ROWS):
            name = f"input_{name}"
        source, kind, feed[name] = name, TensorProto.DOUBLE, x[:, i].copy()
        if column.levels:
            levels, source, kind = column.levels, f"{step}_value", TensorProto.STRING
            codes = {"keys_strings": levels, "values_int64s": range(1, len(levels) + 1)}
            options: dict[str, Any] = {**codes, "default_int64": 0, "domain": "ai.onnx.ml"}
            nodes.append(helper.make_node("LabelEncoder", [name], [f"{step}_code"], **options))
            nodes.append(
                helper.make_node("Cast", [f"{step}_code"], [source], to=TensorProto.DOUBLE)
            )
            feed[name] = np.array([max(levels) + "?", *levels], object)[x[:, i].astype(int)]
        nodes.append(helper.make_node("Unsqueeze", [source, f"{_ROWS}_axis"], [step]))
        inputs.append(helper.make_tensor_value_info(name, kind, ["batch"]))
    parts = [f"{_ROWS}_{i}" for i in range(len(columns))]
    return [*nodes, helper.make_node("Concat", parts, [_ROWS], axis=1)], inputs, feed


def _rename(graph: Any, outputs: Sequence[str]) -> None:
    """The exporter names its values "view", "mean" and so on, and so may a column or an output."""
    outer = {old.name: new for old, new in zip(graph.output, outputs, strict=True)}
    outer |= {"": "", _ROWS: _ROWS}
    for part in (*graph.initializer, *graph.value_info, *graph.output):
        part.name = outer.get(part.name, f"{_ROWS}/{part.name}")
    for names in (names for node in graph.node for names in (node.input, node.output)):
        names[:] = [outer.get(name, f"{_ROWS}/{name}") for name in names]


def export_estimator(estimator: Any) -> bytes:
    if not (used := [column for column in estimator.columns_ if column.used]):
        raise ValueError("the estimator must use a column to be exported, and ignores them all")
    each = getattr(estimator, "estimators_", [estimator])
    prefixes = [f"{own.target_.name}_" * (len(each) > 1) for own in each]
    model, x = _Outputs([own._predictor for own in each]).eval(), _example(each[0]._predictor, used)
    kinds = _OF_MEANS if model.tails else _OF_CLASSES
    names = [prefix + kind for prefix in prefixes for kind in kinds]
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
    metadata = zip(prefixes, map(_metadata, each), strict=True)
    helper.set_model_props(
        proto, {prefix + key: json.dumps(v) for prefix, own in metadata for key, v in own.items()}
    )
    onnx.checker.check_model(proto)
    data = proto.SerializeToString()
    found = open_session(data).run(None, feed)
    for k, own in enumerate(each):
        its = slice(k * len(kinds), (k + 1) * len(kinds))
        _check_outputs(kinds, found[its], expected[its], own._predictor)
    return data
