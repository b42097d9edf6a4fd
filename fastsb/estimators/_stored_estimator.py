"""A fitted estimator as JSON and tensors: its parameters and columns, around its predictor."""

import math
import numbers
from dataclasses import asdict
from typing import TYPE_CHECKING

import fastsb
from fastsb._container import Header, Tensors
from fastsb._types import Untyped
from fastsb.estimators._storage import restore_predictor, store_predictor
from fastsb.tabular import Column

if TYPE_CHECKING:
    from fastsb.estimators import SBClassifier, SBRegressor

    Estimator = SBClassifier | SBRegressor


def store_estimator(estimator: "Estimator") -> tuple[Header, Tensors]:
    names = getattr(fastsb, estimator._stored_type)().get_params()
    parameters = {name: getattr(estimator, name) for name in names} | {
        "device": str(estimator.device)
    }
    if not isinstance(estimator.random_state, numbers.Integral):
        parameters["random_state"] = None
    # JSON cannot hold an infinity.
    if isinstance(ends := parameters.get("target_range"), tuple | list):
        parameters["target_range"] = [None if e in (-math.inf, math.inf) else e for e in ends]
    fields: Header = {"type": estimator._stored_type, "parameters": parameters}
    if hasattr(estimator, "estimators_"):
        stored = [single._to_stored() for single in estimator.estimators_]
        tensors = {
            f"{k}.{n}": t
            for k, (_, single_tensors) in enumerate(stored)
            for n, t in single_tensors.items()
        }
        return fields | {"estimators": [single_fields for single_fields, _ in stored]}, tensors
    of_predictor, tensors = store_predictor(estimator._predictor)
    fields.update(
        of_predictor,
        columns=[asdict(column) for column in estimator.columns_],
        named=hasattr(estimator, "feature_names_in_"),
        target=asdict(estimator.target_),
        rows=estimator._rows,
        held_out=estimator.held_out_,
    )
    return fields, tensors


def _restore_column(fields: Header) -> Column:
    """Rebuild a column from JSON, which has turned its tuples into lists."""
    restored: Header = {
        name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()
    }
    return Column(**restored)


def restore_estimator(kind: Untyped, fields: Header, tensors: Tensors) -> Untyped:
    parameters = dict(fields["parameters"])
    if isinstance(parameters.get("target_range"), list):
        parameters["target_range"] = (*parameters["target_range"],)
    estimator = kind(**parameters)
    if "estimators" in fields:
        singles = []
        for k, single_fields in enumerate(fields["estimators"]):
            prefix = f"{k}."
            its = {n.removeprefix(prefix): t for n, t in tensors.items() if n.startswith(prefix)}
            singles.append(kind._from_stored(single_fields, its))
        return estimator._holding(singles)
    *columns, estimator.target_ = map(_restore_column, (*fields["columns"], fields["target"]))
    estimator._rows, used = fields["rows"], sum(column.used for column in columns)
    predictor = restore_predictor(fields, tensors, columns=used)
    estimator._adopt(predictor, columns, fields["held_out"])
    if not fields["named"]:
        del estimator.feature_names_in_
    return estimator
