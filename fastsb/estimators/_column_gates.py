"""Gates on the numeric features of a wide table, most of which may be noise.

Each member gets its gates from the rows that it trains on, so the held-out rows still judge fairly.
"""

import math

import numpy as np
from scipy.special import softmax
from sklearn.linear_model import lasso_path

_MOST_CHOSEN, _PATIENCE, _LEAST_GATE = 60, 8, 0.02
# The lasso tries this many penalties. The least is this share of the penalty that closes every
# gate.
_PENALTIES, _LEAST_PENALTY = 12, 0.02
_FITTED_ROWS = 4000


def _centred(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return (values - np.average(values, 0, weights)) * np.sqrt(weights / weights.mean())[:, None]


def _prefix_gates(x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Break a stick over the features, as the networks do over their layers.

    Forward selection orders the features and their squares. The extended BIC gives a posterior over
    how many of them are needed, and a feature's gate is the probability that it is among those.
    """
    (rows, features), residuals = x.shape, _centred(y, weights)
    terms = _centred(np.hstack([x, np.square(x)]), weights).astype(np.float32)
    norms, products = np.square(terms).sum(0), terms.T @ residuals.astype(np.float32)
    least_norms, basis = 1e-3 * norms + 1e-20, np.zeros((rows, 0), np.float32)
    order, costs, error = list[int](), [0.0], float(np.square(residuals).sum())
    for count in range(1, min(_MOST_CHOSEN, rows // 3) + 1):
        gains = np.square(products).sum(1) / np.maximum(norms, least_norms) * (norms > least_norms)
        if not gains[best := int(gains.argmax())] > 0 or count > np.argmin(costs) + _PATIENCE:
            break
        direction = terms[:, best] - basis @ (basis.T @ terms[:, best])
        direction /= np.linalg.norm(direction)
        along, basis = terms.T @ direction, np.column_stack([basis, direction])
        norms, products = norms - along**2, products - np.outer(along, products[best] / along[best])
        left = max(error - float(gains[best]), 1e-6 * error)
        charge = y.shape[1] * math.log(rows) / 2 + math.log(max(2 * features / count, 1))
        costs.append(costs[-1] + rows * y.shape[1] / 2 * math.log(left / error) + charge)
        order.append(best % features)
        error = left
    gates = np.zeros(features)
    np.maximum.at(gates, np.array(order, int), softmax(-np.array(costs))[::-1].cumsum()[::-1][1:])
    return gates * (gates >= _LEAST_GATE)


def _lasso_gates(
    x: np.ndarray, y: np.ndarray, weights: np.ndarray, learns: np.ndarray
) -> np.ndarray:
    """Return gates from the lasso's coefficients.

    A ridge on features scaled by the roots of the lasso's coefficients is that lasso.
    """
    x, y = _centred(x, weights), _centred(y, weights)
    penalties = np.abs(x.T @ y).max() / len(x) * np.geomspace(1, _LEAST_PENALTY, _PENALTIES)
    if not penalties[0] > 0:
        return np.zeros((learns.shape[1], x.shape[1]))
    options = {"alphas": penalties, "tol": 0.01, "max_iter": 10_000}
    sizes, errors = [], np.zeros(_PENALTIES)
    for rows in learns.T:
        paths = np.stack(
            [lasso_path(x[rows], target_column[rows], **options)[1] for target_column in y.T]
        )
        errors += np.square(x[~rows] @ paths - y[~rows].T[..., None]).sum((0, 1))
        sizes.append(np.linalg.norm(paths, axis=0))
    chosen = np.stack(sizes)[..., errors.argmin()]
    return np.sqrt(chosen / np.maximum(chosen.max(1, keepdims=True), 1e-30))


def column_gates(
    method: str, x: np.ndarray, y: np.ndarray, weights: np.ndarray, learns: np.ndarray
) -> np.ndarray:
    """Return gates (members, features) between 0 and 1.

    Args:
        method: "prefix" or "lasso".
        x, y: (rows, features) and (rows, outputs), in random order.
        learns: (rows, members) says which members train on each row.
    """
    x, y, weights, learns = (part[:_FITTED_ROWS] for part in (x, y, weights, learns))
    if method == "lasso":
        return _lasso_gates(x, y, weights, learns)
    return np.stack([_prefix_gates(x[rows], y[rows], weights[rows]) for rows in learns.T])
