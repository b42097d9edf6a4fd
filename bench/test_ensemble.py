"""`fit` of five members, against plain PyTorch networks of the same width with the same steps."""

import pytest
import torch

from bench import jobs
from bench.jobs import Fitter, on_one_and_all_threads
from bench.rivals import ensembles
from bench.rivals.ensembles import MEMBERS, PlainConvNet, PlainNet
from fastsb.models import MLP, ConvNet
from fastsb.nn import Ensemble


def wide_rows():
    """Return rows with as many values as an MNIST image, whose classes a network can learn."""
    x = torch.randn(57 * 128, 784)
    return x, (x[:, :10] * x[:, 10:20].sign() + x[:, 20:30]).argmax(1)


@on_one_and_all_threads
@pytest.mark.parametrize("data", [jobs.kin8nm, wide_rows], ids=["narrow", "wide"])
def test_ensemble_of_mlps(race, threads, compiled, data):
    (x, y), epochs = data(), 12
    has_classes, y = not y.is_floating_point(), y.flatten()
    sizes, likelihood = (x.shape[1], 10 if has_classes else 1), ("Gaussian", "Categorical")
    ours = Fitter(
        Ensemble(lambda: MLP(*sizes)), x, y, likelihood=likelihood[has_classes], epochs=epochs
    )
    nets = [PlainNet(*sizes) for _ in range(MEMBERS)]

    def on_one_thread():
        torch.set_num_threads(1)
        loss = ours()
        torch.set_num_threads(threads)
        return loss

    contenders = {"fastsb": ours, "Itself on one thread": on_one_thread}
    if threads == 1:
        contenders = {
            "fastsb": ours,
            "One plain network": lambda: ensembles.trained(nets[0], x, y, epochs),
            "Five under `vmap` / eager": ensembles.vmapped_fitter(nets, x, y, epochs, lambda f: f),
            "Five under `vmap` / compiled": ensembles.vmapped_fitter(nets, x, y, epochs, compiled),
        }
    race("ensembles", f"Five `MLP`s on {x.shape[1]} features", contenders)
    assert ours.history.route == "fused"
    assert ours.history.loss[-1] < ours.history.loss[0]


def test_ensemble_of_convnets(race):
    x, y = jobs.images(512)
    x = x[:, :, :16, :16].clone()
    x[torch.arange(len(x)), 0, y] += 3  # The class is the number of a bright line.
    model = Ensemble(lambda: ConvNet(width=32, max_depth=3))
    ours = Fitter(model, x, y, likelihood="Categorical", epochs=14)
    ours()
    nets = [PlainConvNet(32, max(ours.depth, 1)) for _ in range(MEMBERS)]
    contenders = {
        "fastsb": ours,
        "Five plain networks": lambda: [ensembles.trained(net, x, y, 14) for net in nets],
    }
    race("ensembles", f"Five `ConvNet`s, width 32, depth {ours.depth}", contenders)
    assert ours.history.loss[-1] < ours.history.loss[0]
