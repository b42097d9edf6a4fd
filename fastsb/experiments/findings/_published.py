"""The figures in the supplements to K C, Li and Gilany (2021) and to Panousis et al. (2019)."""

from fastsb.models import METHODS

NAMES = {
    "adaptive": "Adaptive",
    "mc_dropout": "MC dropout",
    "concrete_dropout": "Concrete dropout",
    "ibp_dropout": "IBP dropout",
    "stochastic_depth": "Stochastic depth",
    "bal": "BAL",
    "dun": "DUN",
    "ensemble": "Ensemble",
}

# These are Tables 7 and 8. A row has a "mean/deviation" for each of METHODS, in their order.
_LOG_LIKELIHOOD = """
boston   -2.36/0.22 -2.88/1.03 -2.82/0.01 -3.21/0.06 -2.62/0.43 -3.26/0.07 -2.60/0.35 -2.41/0.25
concrete -2.95/0.06 -3.05/0.31 -3.84/0.01 -3.78/0.01 -3.78/0.23 -3.38/0.04 -3.01/0.21 -3.06/0.18
energy   -0.79/0.07 -0.98/0.51 -2.30/0.01 -3.24/0.01 -3.23/0.28 -3.43/0.13 -1.04/0.16 -1.38/0.22
kin8nm   1.24/0.02 1.23/0.09 1.22/0.04 0.19/0.01 0.37/0.07 -1.62/0.36 1.15/0.08 1.20/0.02
naval    5.79/0.18 5.43/0.74 5.10/0.17 2.82/0.02 3.24/0.16 0.69/1.08 4.25/1.11 5.63/0.05
power    -2.70/0.05 -2.79/0.12 -2.77/0.01 -3.81/0.01 -3.78/0.19 -4.00/0.33 -2.70/0.09 -2.79/0.04
protein  -2.57/0.01 -2.62/0.04 -2.81/0.01 -3.08/0.01 -2.91/0.07 -3.74/0.11 -2.66/0.04 -2.83/0.02
wine     -0.98/0.09 -1.00/0.13 -1.70/0.01 -1.04/0.04 -1.04/0.06 -1.06/0.03 -1.03/0.12 -0.94/0.12
yacht    -0.98/0.11 -1.33/0.44 -1.75/0.01 -3.56/0.02 -3.65/0.22 -3.59/0.18 -2.42/0.52 -1.18/0.21
rank     1.11/0.33 3.11/1.27 4.89/1.90 6.56/0.73 5.89/1.05 7.44/1.01 3.44/1.42 3.11/1.36
"""
_RMSE = """
boston   2.61/0.68 2.83/0.77 2.65/0.17 3.35/1.22 3.04/1.09 3.10/0.09 3.20/0.98 3.28/1.00
concrete 4.58/0.36 4.61/0.57 4.88/0.68 5.00/0.63 4.98/0.51 5.43/0.04 4.61/0.61 6.03/0.58
energy   0.49/0.06 0.57/0.21 0.71/0.28 1.21/0.59 0.77/0.17 1.35/0.05 0.61/0.16 2.09/0.29
kin8nm   0.07/0.01 0.07/0.01 0.07/0.01 0.18/0.01 0.08/0.01 0.27/0.01 0.08/0.01 0.09/0.00
naval    0.00/0.00 0.00/0.00 0.00/0.00 0.01/0.00 0.00/0.00 0.02/0.00 0.00/0.00 0.00/0.00
power    3.61/0.19 3.82/0.35 3.70/0.04 5.52/0.24 4.08/0.33 9.64/1.11 3.57/0.25 4.11/0.17
protein  3.37/0.03 3.43/0.07 3.85/0.02 5.13/0.03 3.66/0.08 7.32/0.26 3.40/0.06 4.71/0.06
wine     0.60/0.05 0.64/0.05 0.64/0.05 0.66/0.04 0.66/0.06 0.70/0.08 0.66/0.06 0.64/0.04
yacht    0.71/0.24 0.88/0.41 1.19/0.38 1.82/1.06 1.82/1.04 1.90/0.19 2.51/1.99 1.58/0.48
rank     1.11/0.33 2.22/0.97 2.78/1.39 6.44/1.01 4.22/1.30 7.33/1.00 3.56/2.40 5.33/2.5
"""


def _parse(text: str) -> dict[tuple[str, str], tuple[float, ...]]:
    return {
        (name, method): tuple(map(float, entry.split("/")))
        for name, *entries in map(str.split, text.strip().splitlines())
        for method, entry in zip(METHODS, entries, strict=True)
    }


# The keys are the score, and then (set, method). The set "rank" holds the mean rank.
PUBLISHED = {"log_likelihood": _parse(_LOG_LIKELIHOOD), "rmse": _parse(_RMSE)}

# Table 5 gives the seconds for an epoch, and those to predict the test images.
_COSTS = {  # Each method has a pair for MNIST and one for CIFAR-10.
    "adaptive": ((18.314, 1.016), (27.232, 1.016)),
    "mc_dropout": ((10.128, 0.469), (16.717, 1.133)),
    "concrete_dropout": ((14.325, 0.938), (15.423, 1.25)),
    "ibp_dropout": ((37.368, 1.273), (37.063, 1.523)),
    "stochastic_depth": ((22.538, 1.406), (41.125, 1.953)),
    "dun": ((14.978, 0.820), (12.142, 0.938)),
    "ensemble": ((50.642, 5.01), (83.583, 8.281)),
}
# Table 6 gives the AUROC's mean and deviation, in the same layout.
_AUROC = {
    "adaptive": ((0.968, 0.028), (0.869, 0.014)),
    "mc_dropout": ((0.956, 0.015), (0.899, 0.004)),
    "concrete_dropout": ((0.951, 0.001), (0.855, 0.009)),
    "stochastic_depth": ((0.912, 0.001), (0.863, 0.018)),
    "dun": ((0.847, 0.014), (0.838, 0.033)),
    "ensemble": ((0.991, 0.002), (0.909, 0.001)),
}
_SETS = [*enumerate(("mnist", "cifar10"))]
COSTS = {(name, m): pairs[i] for m, pairs in _COSTS.items() for i, name in _SETS}
AUROC = {(name, m): pairs[i] for m, pairs in _AUROC.items() for i, name in _SETS}

# Table 1 of Panousis et al. gives the error and r_W in %, and bits of precision. BC-GNJ's row has
# 16 entries for the 15 layers there too.
VGG = {
    "sb_lwta_2": (8.5, 5.18, "10/10/7/10/7/5/6/5/7/7/6/6/9/14/10"),
    "vibnet": (8.8, 5.3, "23 in every layer"),
    "bc_gnj": (8.6, 6.57, "10/10/10/10/10/8/8/8/5/5/5/5/5/6/7/11"),
    "bc_ghs": (9.0, 5.4, "11/12/9/14/10/8/5/5/6/6/6/8/11/17/10"),
}
