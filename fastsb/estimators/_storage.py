"""A fitted predictor as JSON and tensors, as docs/how-it-works/formats.md describes."""

import math
import re
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import nn

from fastsb import _checks
from fastsb._container import Header, Tensors
from fastsb.estimators._blanks import BlankModel
from fastsb.estimators._calibration import NoiseModel
from fastsb.estimators._embedding import Hyperparameters, InputPlan
from fastsb.estimators._encoding import Encoder, FeatureLayout
from fastsb.estimators._network import FittedEnsemble, NetworkSize, new_ensemble
from fastsb.estimators._old_data import migrate_predictor
from fastsb.estimators._predictor import ClassPredictor, RegressionPredictor, TemperatureScaling
from fastsb.estimators._target_range import TargetRange
from fastsb.estimators._torch_settings import on_cpu
from fastsb.io import check_shapes, without_weights

# A file has these names for the fields of the dataclasses.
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
    name = re.sub(r"ensemble\.members\.\d+\.stack\.sticks\.", "sticks.", name)
    name = re.sub(r"ensemble\.members\.(\d+)\.stack\.", r"stacks.\1.", name)
    return re.sub(r"ensemble\.members\.\d+\.", "", name).replace("input.", "inputs.")


def _by_stored_name(predictor: nn.Module) -> dict[str, Tensors]:
    """A file joins the members' tensors of one name, apart from those of their stacks."""
    parts: dict[str, Tensors] = {}
    for name, tensor in predictor.state_dict().items():
        parts.setdefault(_stored_name(name), {})[name] = tensor
    return parts


def _axis_of_members(stored_name: str) -> int | None:
    """Return None for a tensor that the members share."""
    if "sticks." in stored_name or stored_name.endswith(".whitener"):
        return None
    return int(stored_name.endswith(".table"))


def _stored_tensors(predictor: nn.Module) -> Tensors:
    tensors = {}
    for name, parts in _by_stored_name(predictor).items():
        axis, each = _axis_of_members(name), [*parts.values()]
        is_joined = axis is not None and len(each) > 1
        tensors[name] = torch.cat(each, axis or 0) if is_joined else each[0].contiguous()
    return tensors


def _load_tensors(predictor: nn.Module, tensors: Tensors) -> None:
    """The predictor has no weights yet, so the shapes are checked before any memory is taken."""
    groups, expected, state = _by_stored_name(predictor), Tensors(), Tensors()
    for name, parts in groups.items():
        shape, axis = [*(first := next(iter(parts.values()))).shape], _axis_of_members(name)
        if axis is not None and len(parts) > 1:
            shape[axis] *= len(parts)
        expected[name] = torch.empty(shape, dtype=first.dtype, device="meta")
    check_shapes(expected, tensors)
    for name, parts in groups.items():
        axis, pieces = _axis_of_members(name), (tensors[name].clone(),) * len(parts)
        if axis is not None and len(parts) > 1:
            pieces = pieces[0].tensor_split(len(parts), axis)
        state |= dict(zip(parts, pieces, strict=True))
    predictor.load_state_dict(state, assign=True)


def _fields(value: Any) -> Header:
    return {_FIELD_NAMES.get(name, name): field for name, field in asdict(value).items()}


def _from_fields(kind: Any, fields: Header) -> Any:
    stored = {name: _FIELD_NAMES.get(name, name) for name in kind.__annotations__}
    return kind(**{name: fields[key] for name, key in stored.items()})


def store_predictor(predictor: Any) -> tuple[Header, Tensors]:
    def describe(ensemble: FittedEnsemble) -> Header:
        recipe, layers = _fields(ensemble.plan.hyperparameters), ensemble.masks.shape[2]
        return {"recipe": recipe, **ensemble.size._asdict(), "layers": layers}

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
    return fields, _stored_tensors(predictor)


def _build(fields: Header) -> Any:
    layout = _from_fields(FeatureLayout, fields["layout"])

    def build(part: Header) -> FittedEnsemble:
        plan = InputPlan(layout, _from_fields(Hyperparameters, part["recipe"]))
        layers = _checks.integer("layers", part["layers"], 1, part["max_depth"])
        return FittedEnsemble(new_ensemble(plan, _from_fields(NetworkSize, part), None), layers)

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
        _load_tensors(predictor, tensors)
        # The parts must fit together.
        predictor.requires_grad_(False).eval().run([np.zeros(0)] * columns, 0)
    return predictor
