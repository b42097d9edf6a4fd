"""`fit` of a converted residual network, beside the training of that network without gates."""

import copy
import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fastsb
from bench.gpu.contenders import MODES, train, training_step
from bench.gpu.jobs._common import FASTSB, Job
from bench.gpu.settings import Settings
from bench.gpu.timing import Contender, check_at_most
from fastsb.training import CategoricalLikelihood, fit

_CLASSES, _MAX_FLOPS, _LR = 10, 0.5, 2e-3


class _Block(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(channels)
        self.second = nn.Conv2d(channels, channels, 3, padding=1)

    def forward(self, h: Tensor) -> Tensor:
        return h + self.second(F.relu(self.norm(self.first(h))))


class ResNet(nn.Module):
    """A user's model, which knows nothing of fastsb."""

    def __init__(self, channels: int, blocks: int) -> None:
        super().__init__()
        self.stem = nn.Conv2d(1, channels, 3, stride=2, padding=1)
        self.blocks = nn.Sequential(*(_Block(channels) for _ in range(blocks)))
        self.head = nn.Linear(channels, _CLASSES)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.blocks(self.stem(x)).mean((2, 3)))


def _fit(column: str, form: str, settings: Settings) -> Contender:
    # Each class is a texture of 2 x 2 pixels, under noise.
    y = torch.randint(_CLASSES, (settings.fit_batches * settings.batch,))
    tiles = settings.image_size // 2
    x = torch.randn(_CLASSES, 1, 2, 2).repeat(1, 1, tiles, tiles)[y]
    x, y = (x + torch.randn_like(x)).to(settings.device), y.to(settings.device)
    model = ResNet(settings.channels, settings.depth)
    model = model.to(settings.device, memory_format=torch.channels_last)
    if column == FASTSB:
        model = fastsb.convert(model, x[:8], max_flops=_MAX_FLOPS)

    def fit_with_gates(epochs: int) -> float:
        gated, options = copy.deepcopy(model), {"batch_size": settings.batch, "progress": False}
        history = fit(gated, CategoricalLikelihood(), x, y, epochs=epochs, seed=0, **options)
        if epochs == settings.fine_tuning_epochs:
            check_at_most("the share of the FLOPs that is kept", gated.flops_kept, _MAX_FLOPS)
        return history.loss[-1]

    def fit_without_gates(epochs: int) -> float:
        plain, mode = copy.deepcopy(model), MODES[column]
        loss = mode.compile(lambda x, y: F.cross_entropy(plain(x), y), settings)
        step = mode.capture(training_step(loss, [*plain.parameters()]), settings)
        return float(train(step, x, y, epochs=epochs, batch=settings.batch, lr=_LR))

    def verify(loss: float) -> None:
        # In a real run, the limit is under half of the loss of a guess.
        check_at_most("the last loss", loss, settings.fit_tolerance * 0.3 * math.log(_CLASSES))

    run = fit_with_gates if column == FASTSB else fit_without_gates
    return Contender(lambda: run(1), lambda: run(settings.fine_tuning_epochs), verify)


FIT = Job(
    "`fit` of a converted ResNet",
    _fit,
    {FASTSB: ("",)} | dict.fromkeys(MODES, ("without gates",)),
    same_work=False,
)
