"""Long and interrupted runs: python -m tests.hardening.endurance KILLS STEPS"""

import copy
import itertools
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch

import fastsb
from fastsb.models import MLP, ConvNet
from fastsb.nn import LWTALinear
from fastsb.training import CategoricalLikelihood, _checkpoint, fit

_MOST_GROWTH = 4 << 20  # bytes; over 100,000 steps, a leak of 60 bytes a step exceeds it


def train(folder, epochs):
    """Nearly all of its time goes into writing the two files."""
    torch.manual_seed(0)
    model, x = MLP(4, 2, width=64, max_depth=8), torch.randn(8, 4)
    model.register_forward_pre_hook(lambda *_: fastsb.save(model, folder / "model"))
    options = {"checkpoint": folder / "checkpoint", "checkpoint_seconds": 0, "seed": 0}
    fit(model, CategoricalLikelihood(), x, x[:, 0] > 0, epochs=epochs, progress=False, **options)
    return model.state_dict()


def kill_at_random(folder, kills):
    """Both files open after every kill, and the run ends as an unbroken one does."""
    rng, epochs, reached = random.Random(0), 3 * kills + 2, []
    start = time.monotonic()
    whole = train(folder / "whole", epochs)
    epoch_seconds = (time.monotonic() - start) / epochs
    for _ in range(kills):
        path = folder / "checkpoint"
        before = path.stat().st_mtime_ns if path.exists() else 0
        if not (child := os.fork()):
            try:
                train(folder, epochs)
            finally:
                os._exit(0)
        while not (path.exists() and path.stat().st_mtime_ns != before):
            if os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                break
            time.sleep(1e-3)
        time.sleep(rng.random() * min(epoch_seconds, 0.02))
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        reached.append(len(_checkpoint.read(path)[0]["history"]["loss"]))
        assert isinstance(fastsb.load(folder / "model"), MLP)
    assert reached == sorted(reached)
    assert len(set(reached)) > 1
    torch.testing.assert_close(train(folder, epochs), whole, atol=0, rtol=0)
    print(f"{kills} kills, in {len(set(reached))} epochs: every file opened")


def growth(model, shape, steps):
    """Of the resident memory, from a fifth of one `fit` to its last step."""
    x, sizes, taken = torch.randn(800, *shape), [], itertools.count()

    def note(*_):
        if next(taken) in (steps // 5, steps):
            sizes.append(psutil.Process().memory_info().rss)

    y, epochs = x.flatten(1)[:, 0] > 0, -(-steps // 100)
    # The first calibration imports SciPy's optimisers, which is no growth.
    fit(copy.deepcopy(model), CategoricalLikelihood(), x, y, epochs=1, batch_size=8, progress=False)
    model.register_forward_pre_hook(note)
    fit(model, CategoricalLikelihood(), x, y, epochs=epochs, batch_size=8, progress=False)
    return sizes[1] - sizes[0]


def main(kills, steps):
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    with tempfile.TemporaryDirectory() as folder:
        kill_at_random(Path(folder), kills)
    lwta = torch.nn.Sequential(LWTALinear(4, 16), LWTALinear(16, 2, competitors=1))
    networks = {"dense": (MLP(4, 2, width=16), (4,)), "SB-LWTA": (lwta, (4,))}
    networks["convolutional"] = ConvNet(1, 2, width=4), (1, 4, 4)
    for name, network in networks.items():
        grown = growth(*network, steps)
        print(f"{name}: {grown / 2**20:+.2f} MiB in {steps:,} steps", flush=True)
        assert grown < _MOST_GROWTH


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
