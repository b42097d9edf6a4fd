"""A fitted estimator as JSON and tensors: formats 2 and 3 of docs/model-file.md."""

import numbers
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastsb._tables import Column
from fastsb.compression import _model_file
from fastsb.estimators._base import SBEstimator
from fastsb.estimators._classifier import SBClassifier
from fastsb.estimators._encoder import Encoder, Layout
from fastsb.estimators._ensemble import Ensemble
from fastsb.estimators._inputs import Recipe
from fastsb.estimators._isolation import isolated
from fastsb.estimators._noise import Noise
from fastsb.estimators._predictors import ClassPredictor, MeanPredictor, Predictor, Tempering
from fastsb.estimators._regressor import SBRegressor

_SIZES = "outputs", "width", "max_depth", "layers"


def _ensemble_fields(ensemble: Ensemble) -> dict[str, Any]:
    return {"recipe": asdict(ensemble.inputs.recipe), **{k: getattr(ensemble, k) for k in _SIZES}}


def serialise(estimator: SBEstimator) -> bytes:
    predictor: Any = estimator._predictor
    parameters = SBRegressor().get_params()
    parameters = {name: getattr(estimator, name) for name in parameters}
    if not isinstance(parameters["random_state"], numbers.Integral):
        parameters["random_state"] = None
    fields = {
        "parameters": parameters,
        "columns": [asdict(column) for column in estimator.columns_],
        "named": hasattr(estimator, "feature_names_in_"),
        "target": asdict(estimator._target),
        "rows": estimator._rows,
        "held_out": estimator.held_out_,
        "layout": asdict(predictor.encoder.layout),
        "ensembles": [*map(_ensemble_fields, predictor.ensembles)],
        "weights": predictor.weights,
        "calibration": asdict(predictor.calibration),
    }
    if isinstance(estimator, SBClassifier):
        classes = estimator.classes_
        dtype = "U" if classes.dtype.kind == "U" else classes.dtype.name
        fields.update(type="SBClassifier", classes=classes.tolist(), class_dtype=dtype)
    else:
        scales = None if predictor.scales is None else _ensemble_fields(predictor.scales)
        fields.update(type="SBRegressor", scales=scales, units=[predictor.centre, predictor.scale])
    tensors = {name: value.contiguous() for name, value in predictor.state_dict().items()}
    header = {"version": _model_file.ESTIMATOR_VERSION, "packed": {}, "model": fields}
    return _model_file.seal(header, tensors)


def _predictor(fields: dict[str, Any]) -> Predictor:
    layout = Layout(**fields["layout"])

    def ensemble(part: dict[str, Any]) -> Ensemble:
        return Ensemble(layout, Recipe(**part["recipe"]), *(part[k] for k in _SIZES))

    shared = Encoder(layout), [*map(ensemble, fields["ensembles"])], fields["weights"]
    if fields["type"] == "SBClassifier":
        return ClassPredictor(*shared, Tempering(**fields["calibration"]))
    scales = fields["scales"] and ensemble(fields["scales"])
    return MeanPredictor(*shared, scales, Noise(**fields["calibration"]), *fields["units"])


def assemble(fields: dict[str, Any], tensors: dict[str, Tensor]) -> SBEstimator:
    kind = {"SBRegressor": SBRegressor, "SBClassifier": SBClassifier}[fields["type"]]
    estimator = kind(**fields["parameters"])
    *columns, target = (
        Column(**{**c, "levels": tuple(c["levels"]), "rare": tuple(c.get("rare", ()))})
        for c in (*fields["columns"], fields["target"])
    )
    with isolated():
        with torch.device("meta"):  # sizes from the file allocate nothing until they are checked
            predictor = _predictor(fields)
        _model_file.check_state(predictor, tensors)
        predictor.load_state_dict({k: v.clone() for k, v in tensors.items()}, assign=True)
        blank = [np.zeros(0) for column in columns if column.used]
        predictor.requires_grad_(False).eval().run(blank, 0)  # the parts must fit together
    estimator._target, estimator._rows = target, fields["rows"]
    if kind is SBClassifier:
        estimator.classes_ = np.array(fields["classes"], fields["class_dtype"])
    estimator._adopt(predictor, columns, fields["held_out"])
    if not fields["named"]:
        del estimator.feature_names_in_
    return estimator
