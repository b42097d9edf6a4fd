"""Opens the estimators that earlier releases stored, by bringing their contents up to date.

Model files of formats 2 and 3, and the pickles of that time, lack the fields that were added
later. Each is given the value with which the estimator predicts as it did.
"""

import math
from types import SimpleNamespace

import numpy as np

from fastsb._container import Header
from fastsb._types import Options

# This is the `__dict__` of a pickled object.
State = Options

_LATER_PARAMETERS: dict[str, State] = {
    "SBRegressor": {"time_limit": None, "device": "cpu", "target_range": "auto"},
    "SBClassifier": {"time_limit": None, "device": "cpu", "class_weight": None},
}
_LATER_HYPERPARAMETERS = {
    "grids": (),
    "waves": 0.0,
    "channels": 8,
    "level_strength": 1.0,
    "level_dropout": 0.1,
    "soft_clip": 0.0,
    "linear": False,
    "log_target": False,
    "selection": None,
}
_LATER_LAYOUT = {"statistics": (), "recoded": (), "held_dates": ()}


def migrate_predictor(fields: Header) -> Header:
    """Return a predictor's stored fields, with those that earlier formats lack.

    One of format 2 or 3 has no model of blanks, and so it stays without the field "redundant".
    """

    def migrate_ensemble(ensemble: Header) -> Header:
        return (
            {"structures": 4} | ensemble | {"recipe": _LATER_HYPERPARAMETERS | ensemble["recipe"]}
        )

    fields = {"inflation": 1.0, "importances": [], **fields}
    fields["ensembles"] = [*map(migrate_ensemble, fields["ensembles"])]
    fields["layout"] = _LATER_LAYOUT | fields["layout"]
    if "units" not in fields:
        return {"priors": [], "conformal_scores": [], "class_scores": []} | fields
    fields["scales"] = fields["scales"] and migrate_ensemble(fields["scales"])
    return {"range": [None, None, False], "target_model": None} | fields


def migrate_estimator(state: State, stored_type: str) -> State:
    """Return a pickled estimator's attributes as they are pickled today.

    Release 0.1.0 pickled the predictor's private classes. `fastsb._pickles` loads them as bare
    attributes, which become the fields and tensors of a model file of format 2.
    """
    state = _LATER_PARAMETERS[stored_type] | state
    if "_target" not in state:
        return state

    def describe(ensemble: SimpleNamespace) -> Header:
        return vars(ensemble) | {"recipe": vars(ensemble.inputs.recipe)}

    predictor = state["_predictor"]
    fields = {
        "layout": vars(predictor.encoder.layout),
        "ensembles": [*map(describe, predictor.ensembles)],
        "weights": predictor.weights,
        "calibration": vars(predictor.calibration),
    }
    if hasattr(predictor, "centre"):
        fields["scales"] = predictor.scales and describe(predictor.scales)
        fields["units"] = [predictor.centre, predictor.scale]
    state["target_"] = state.pop("_target")
    return state | {"_predictor": (fields, predictor.state_dict())}


def migrate_distribution(state: State) -> State:
    """Return a pickled `PredictiveDistribution`'s attributes as they are pickled today."""
    if "_parts" in state:
        return state
    state = {"_range_is_guessed": False} | state
    ends, shape = state.pop("_ends", (-math.inf, math.inf, False)), state.get("_shape")
    shape = (shape.df, shape.skew) if shape else (state.pop("_df"), state.pop("_skew"))
    std = np.hypot(state["model_std"], state["noise_std"])
    parts = {"location": state["_mean"], "scale": std, "low": ends[0], "high": ends[1]}
    return state | {"_shape": shape, "_range": ends, "_parts": parts}
