"""What users pass to an estimator as X and as weights, checked."""

from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.utils import check_array


def as_frame(x: Any) -> pd.DataFrame:
    if sparse.issparse(x):
        raise TypeError("X must be dense, got a sparse matrix; call .toarray() on it")
    if not isinstance(x, pd.DataFrame):  # narwhals would refuse repeated names
        x = nw.from_native(x, eager_only=True, pass_through=True, allow_series=True)
        x = x.to_pandas() if isinstance(x, nw.DataFrame | nw.Series) else x
    if isinstance(x, pd.DataFrame):
        if not x.size:
            raise ValueError(f"X must have at least one row and one column, got shape {x.shape}")
        return x
    if isinstance(x, np.ma.MaskedArray):
        x = np.ma.filled(x.astype(np.float64 if x.dtype.kind in "biuf" else object), np.nan)
    elif isinstance(x, list | tuple) and np.asarray(x).dtype.kind == "U":
        x = np.array(x, object)  # NumPy would turn the numbers among the text into text
    return pd.DataFrame(check_array(x, dtype=None, ensure_all_finite=False), copy=False)


def check_weights(weights: Any, rows: int) -> np.ndarray:
    weights = np.asarray(1.0 if weights is None else weights, np.float64)
    weights = np.full(rows, weights) if not weights.ndim else weights
    if weights.shape != (rows,):
        raise ValueError(f"sample_weight must have shape ({rows},), got {weights.shape}")
    if (wrong := ~(np.isfinite(weights) & (weights >= 0))).any():
        raise ValueError(
            f"sample_weight must be finite and not negative, got {weights[wrong][0]} at position "
            f"{wrong.argmax()}"
        )
    if not weights.any():
        raise ValueError("sample_weight must have a positive entry, but all the weights are zero")
    return weights
