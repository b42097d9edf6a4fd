"""A fitted predictor as JSON and tensors, as docs/how-it-works/formats.md describes."""

import math
import re
from dataclasses import asdict
from typing import TYPE_CHECKING, TypeVar

import numpy as np
import torch
from torch import nn

from fastsb import _checks
from fastsb._container import Header, Tensors
from fastsb.estimators._bins import Bins
from fastsb.estimators._blanks import BlankModel
from fastsb.estimators._calibration import NoiseModel
from fastsb.estimators._embedding import Hyperparameters, InputPlan
from fastsb.estimators._encoding import Encoder, FeatureLayout
from fastsb.estimators._network import FittedEnsemble, NetworkSize, new_ensemble
from fastsb.estimators._old_data import migrate_predictor
from fastsb.estimators._predictor import (
    ClassPredictor,
    Predictor,
    RegressionPredictor,
    TemperatureScaling,
)
from fastsb.estimators._shapes import Histogram, RemoteValues
from fastsb.estimators._target_model import TargetModel
from fastsb.estimators._target_range import TargetRange
from fastsb.estimators._torch_settings import on_cpu
from fastsb.io import check_shapes, without_weights

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Record = TypeVar("Record")

# A file has these names for the fields of the dataclasses.
_FIELD_NAMES = {
    "with_missing": "gappy",
    "bins": "spans",
    "piecewise_linear": "curves",
    "knot_dropout": "curve_dropout",
    "inverse_temperature": "sharpness",
    "label_smoothing": "doubt",
}


_ATTRIBUTES = "inflation", "importances", "priors", "conformal_scores", "class_scores"
_FURTHER_ENSEMBLES = "scales", "bin_logits", "remote_logits"


def _stored_name(name: str) -> str:
    name = re.sub(r"ensemble\.members\.\d+\.stack\.sticks\.", "sticks.", name)
    name = re.sub(r"ensemble\.members\.(\d+)\.stack\.", r"stacks.\1.", name)
    return re.sub(r"ensemble\.members\.\d+\.", "", name).replace("input.", "inputs.")


def _by_stored_name(predictor: nn.Module) -> dict[str, Tensors]:
    """Return the names of the predictor's tensors, grouped by their name in a file.

    A file joins the members' tensors of one name, apart from those of their stacks.
    """
    parts: dict[str, Tensors] = {}
    for name, tensor in predictor.state_dict().items():
        parts.setdefault(_stored_name(name), {})[name] = tensor
    return parts


def _axis_of_members(stored_name: str) -> int | None:
    """Return the axis along which the members' tensors are joined, or None for a tensor that the
    members share.
    """
    if "sticks." in stored_name or stored_name.endswith(".whitener"):
        return None
    return int(stored_name.endswith(".table"))


def _stored_tensors(predictor: nn.Module) -> Tensors:
    tensors = {}
    for name, parts in _by_stored_name(predictor).items():
        axis, member_tensors = _axis_of_members(name), [*parts.values()]
        is_joined = axis is not None and len(member_tensors) > 1
        tensors[name] = (
            torch.cat(member_tensors, axis or 0) if is_joined else member_tensors[0].contiguous()
        )
    return tensors


def _load_tensors(predictor: nn.Module, tensors: Tensors) -> None:
    """Load the stored tensors.

    The predictor has no weights yet, so the shapes are checked before any memory is allocated.
    """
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


def _fields(value: "DataclassInstance") -> Header:
    return {_FIELD_NAMES.get(name, name): field for name, field in asdict(value).items()}


def _from_fields(kind: type[Record], fields: Header) -> Record:
    stored = {name: _FIELD_NAMES.get(name, name) for name in kind.__annotations__}
    return kind(**{name: fields[key] for name, key in stored.items()})


def _as_lists(values: Histogram | RemoteValues | None) -> list[object] | None:
    return values and [np.asarray(value).tolist() for value in values]


def _target_fields(learned: TargetModel) -> Header:
    """Return the target model as JSON.

    JSON has no infinity, so a missing end or limit becomes null.
    """
    bins = learned.bins and {
        "marginal": _as_lists(learned.bins.marginal),
        "levels": learned.bins.levels.tolist(),
        **{
            name: getattr(learned.bins, name)
            for name in ("blend", "signal", "point_masses", "least_mass")
        },
    }
    return vars(learned) | {
        "ends": [None if math.isinf(end) else end for end in learned.ends],
        "familiar": [None if math.isinf(limit) else limit for limit in learned.familiar],
        "histogram": _as_lists(learned.histogram),
        "remote": _as_lists(learned.remote),
        "bins": bins,
    }


def _target_model(fields: Header, units: list[float]) -> TargetModel:
    bins, remote, default = fields["bins"], fields["remote"], TargetModel()
    restored: Header = {
        name: (
            *(
                d if v is None else v
                for v, d in zip(fields[name], getattr(default, name), strict=True)
            ),
        )
        for name in ("ends", "familiar")
    }
    restored["atoms"] = (*fields["atoms"],)
    restored["histogram"] = fields["histogram"] and Histogram(*map(np.array, fields["histogram"]))
    restored["remote"] = remote and RemoteValues(remote[0], remote[1], *map(np.array, remote[2:]))
    if bins:
        arrays = {
            "marginal": Histogram(*map(np.array, bins["marginal"])),
            "levels": np.array(bins["levels"]),
        }
        restored["bins"] = Bins(**bins | arrays, units=(units[0], units[1]))
    return TargetModel(**fields | restored)


def store_predictor(predictor: Predictor) -> tuple[Header, Tensors]:
    def describe(ensemble: FittedEnsemble) -> Header:
        recipe, (_, structures, layers, _) = (
            _fields(ensemble.plan.hyperparameters),
            ensemble.masks.shape,
        )
        return {
            "recipe": recipe,
            **ensemble.size._asdict(),
            "layers": layers,
            "structures": structures,
        }

    fields: Header = {
        "layout": _fields(predictor.encoder.layout),
        "ensembles": [*map(describe, predictor.ensembles)],
        "weights": predictor.weights,
        "calibration": _fields(predictor.calibration),
    }
    fields |= {name: getattr(predictor, name) for name in _ATTRIBUTES if hasattr(predictor, name)}
    if predictor.reference is not None:
        fields["reference_rows"] = len(predictor.reference)
    if predictor.blanks is not None:
        fields["redundant"] = predictor.blanks.redundant
    if isinstance(predictor, RegressionPredictor):
        fields["range"] = [None if math.isinf(end) else end for end in predictor.target_range]
        further = {name: getattr(predictor, name) for name in _FURTHER_ENSEMBLES}
        fields |= {name: module and describe(module) for name, module in further.items()}
        fields["target_model"] = _target_fields(predictor.target_model)
        fields["units"] = [predictor.centre, predictor.scale]
    return fields, _stored_tensors(predictor)


def _build(fields: Header) -> Predictor:
    layout = _from_fields(FeatureLayout, fields["layout"])

    def build(part: Header) -> FittedEnsemble:
        plan = InputPlan(layout, _from_fields(Hyperparameters, part["recipe"]))
        layers = _checks.integer("layers", part["layers"], 1, part["max_depth"])
        ensemble = new_ensemble(plan, _from_fields(NetworkSize, part), None)
        return FittedEnsemble(ensemble, layers, _checks.integer("structures", part["structures"]))

    parts = Encoder(layout), [*map(build, fields["ensembles"])], fields["weights"]
    if "units" not in fields:
        return ClassPredictor(*parts, _from_fields(TemperatureScaling, fields["calibration"]))
    noise = _from_fields(NoiseModel, fields["calibration"])
    predictor = RegressionPredictor(*parts, noise, units=fields["units"])
    for name in (name for name in _FURTHER_ENSEMBLES if fields.get(name)):
        setattr(predictor, name, build(fields[name]))
    if fields["target_model"]:
        predictor.target_model = _target_model(fields["target_model"], fields["units"])
    named_ends = zip(TargetRange._fields, fields["range"], strict=True)
    predictor.target_range = TargetRange(
        **{name: end for name, end in named_ends if end is not None}
    )
    return predictor


def restore_predictor(fields: Header, tensors: Tensors, *, columns: int) -> Predictor:
    """Rebuild a predictor from its stored fields.

    `columns` is the number of columns that it reads.
    """
    fields = migrate_predictor(fields)
    with on_cpu():
        with without_weights():
            predictor = _build(fields)
            if rows := fields.get("reference_rows"):
                predictor.reference = torch.zeros(rows, columns, dtype=torch.float64)
            if "redundant" in fields:
                predictor.blanks = BlankModel(columns, fields["redundant"])
        for name in fields.keys() & _ATTRIBUTES:
            setattr(predictor, name, fields[name])
        _load_tensors(predictor, tensors)
        # This trial call fails if the stored parts do not fit together.
        predictor.requires_grad_(False).eval().run(np.zeros((0, columns)))
    return predictor
