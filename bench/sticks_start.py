"""How the sticks' starting point moves depth and held-out likelihood: python -m bench.sticks_start

No test split is read. A fifth of each training set is held out; the noise scale is refitted there.
"""

import numpy as np
import torch

import fastsb
from fastsb.datasets import load_uci, periodic
from fastsb.models import MLP
from fastsb.training import GaussianLikelihood, fit

STARTS = [((1.1, 2.0), 0), ((3.0, 1.0), 4), ((8.0, 1.0), 2), ((8.0, 1.0), 4), ((8.0, 1.0), 8)]
SEEDS = range(3)


def held_out(name: str, seed: int, start: tuple[float, float], depth: int) -> tuple[float, int]:
    """The log-likelihood per held-out row, of standardised targets, and the inferred depth."""
    kind, _, rows = name.partition(" ")
    x, y = periodic(int(rows) * 5 // 4, seed=seed) if rows else load_uci(kind)[:2]
    order = np.random.default_rng(seed).permutation(len(x))
    x, y = (torch.tensor((v[order] - v.mean(0)) / v.std(0)).float() for v in (x, y))
    cut = len(x) * 4 // 5
    torch.manual_seed(seed)
    model = MLP(x.shape[1], width=20 if rows else 100, start=start, start_depth=depth)
    likelihood = GaussianLikelihood()
    fit(model, likelihood, x[:cut], y[:cut], seed=seed, progress=False)
    draws = fastsb.sample(model, x[cut:], 100, seed=seed)
    likelihood.calibrate(draws, y[cut:])
    return float(likelihood.predictive(draws).log_prob(y[cut:]).mean()), fastsb.summary(model).depth


def main() -> None:
    torch.set_num_threads(1)
    names = ["periodic 40", "periodic 400", "periodic 1600", "concrete", "kin8nm"]
    print(f"| `start` | `start_depth` | {' | '.join(names)} | mean |")
    print("| --- " * (len(names) + 3) + "|")
    for start, depth in STARTS:
        means = [np.mean([held_out(n, s, start, depth) for s in SEEDS], axis=0) for n in names]
        cells = " | ".join(f"{score:.2f} ({found:.1f})" for score, found in means)
        print(f"| {start} | {depth} | {cells} | {np.mean(means, axis=0)[0]:.3f} |", flush=True)


if __name__ == "__main__":
    main()
