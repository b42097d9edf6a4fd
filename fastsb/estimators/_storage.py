"""A fitted predictor as JSON and tensors, as docs/how-it-works/formats.md describes."""

import math
import re
from dataclasses import asdict
from typing import Any

import numpy as np

from fastsb._container import Header, Tensors
from fastsb.estimators._blanks import BlankModel
from fastsb.estimators._calibration import NoiseModel
from fastsb.estimators._embedding import Hyperparameters
from fastsb.estimators._encoding import Encoder, FeatureLayout
from fastsb.estimators._network import Ensemble, EnsembleSize
from fastsb.estimators._old_data import migrate_predictor
from fastsb.estimators._predictor import ClassPredictor, RegressionPredictor, TemperatureScaling
from fastsb.estimators._target_range import TargetRange
from fastsb.estimators._torch_settings import on_cpu
from fastsb.io import check_shapes, without_weights

# What a file calls an ensemble's tensors, and the fields of the dataclasses.
_TENSOR_NAMES = {
    "input.": "inputs.",
    "stack.sticks.": "sticks.",
    "stack.members.": "stacks.",
    "stack.masks": "masks",
    "head.weight": "head",
    "head.bias": "head_bias",
}
_FIELD_NAMES = {
    "with_missing": "gappy",
    "bins": "spans",
    "piecewise_linear": "curves",
    "knot_dropout": "curve_dropout",
    "inverse_temperature": "sharpness",
    "label_smoothing": "doubt",
}


_ATTRIBUTES = "inflation", "importances", "priors", "conformal_scores"


def _stored_name(name: str) -> str:
    return re.sub("|".join(map(re.escape, _TENSOR_NAMES)), lambda m: _TENSOR_NAMES[m[0]], name)


def _fields(value: Any) -> Header:
    return {_FIELD_NAMES.get(name, name): field for name, field in asdict(value).items()}


def _from_fields(kind: Any, fields: Header) -> Any:
    stored = {name: _FIELD_NAMES.get(name, name) for name in kind.__annotations__}
    return kind(**{name: fields[key] for name, key in stored.items()})


def store_predictor(predictor: Any) -> tuple[Header, Tensors]:
    def describe(ensemble: Ensemble) -> Header:
        (_, outputs, width), stack = ensemble.head.weight.shape, ensemble.stack
        size = EnsembleSize(outputs, width, stack.max_depth, layers=stack.masks.shape[2])
        return {"recipe": _fields(ensemble.input.hyperparameters), **size._asdict()}

    fields = {
        "layout": _fields(predictor.encoder.layout),
        "ensembles": [*map(describe, predictor.ensembles)],
        "weights": predictor.weights,
        "calibration": _fields(predictor.calibration),
    }
    fields |= {name: getattr(predictor, name) for name in _ATTRIBUTES if hasattr(predictor, name)}
    if predictor.blanks is not None:
        fields["redundant"] = predictor.blanks.redundant
    if isinstance(predictor, RegressionPredictor):
        fields["range"] = [None if math.isinf(each) else each for each in predictor.target_range]
        fields["scales"] = predictor.scales and describe(predictor.scales)
        fields["units"] = [predictor.centre, predictor.scale]
    return fields, {_stored_name(n): t.contiguous() for n, t in predictor.state_dict().items()}


def _build(fields: Header) -> Any:
    layout = _from_fields(FeatureLayout, fields["layout"])

    def build(part: Header) -> Ensemble:
        preset = _from_fields(Hyperparameters, part["recipe"])
        return Ensemble(layout, preset, _from_fields(EnsembleSize, part))

    parts = Encoder(layout), [*map(build, fields["ensembles"])], fields["weights"]
    if "units" not in fields:
        return ClassPredictor(*parts, _from_fields(TemperatureScaling, fields["calibration"]))
    noise, scales = _from_fields(NoiseModel, fields["calibration"]), fields["scales"]
    scales = scales and build(scales)
    predictor = RegressionPredictor(*parts, noise, scales=scales, units=fields["units"])
    each = zip(TargetRange._fields, fields["range"], strict=True)
    predictor.target_range = TargetRange(**{name: end for name, end in each if end is not None})
    return predictor


def restore_predictor(fields: Header, tensors: Tensors, *, columns: int) -> Any:
    """`columns` is the number that it reads."""
    fields = migrate_predictor(fields)
    with on_cpu():
        with without_weights():
            predictor = _build(fields)
            if "redundant" in fields:
                predictor.blanks = BlankModel(columns, fields["redundant"])
        vars(predictor).update({name: fields[name] for name in _ATTRIBUTES if name in fields})
        own = predictor.state_dict()
        check_shapes({_stored_name(name): value for name, value in own.items()}, tensors)
        predictor.load_state_dict({n: tensors[_stored_name(n)].clone() for n in own}, assign=True)
        # The parts must fit together.
        predictor.requires_grad_(False).eval().run([np.zeros(0)] * columns, 0)
    return predictor
