"""A whole SB-LWTA training step of each LeNet, as halfway through a fit."""

import copy
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

import fastsb
from bench.gpu.contenders import MODES, training_step
from bench.gpu.jobs._common import CUDA_GRAPH, REFERENCE_DRAWS, Job, check_mean_loss, repeated
from bench.gpu.settings import Settings
from bench.gpu.timing import Contender
from bench.rivals.lwta import Eager
from fastsb.models import LeNet5, LeNet300
from fastsb.models._lwta import SequentialNetwork
from fastsb.nn import GatedLayer, LWTAConv2d, LWTALinear
from fastsb.training import CategoricalLikelihood, Run
from fastsb.training import Settings as FitSettings

_BATCH, _ROWS, _LR = 250, 55_000, 1e-7
_SETTINGS = FitSettings(
    epochs=1,
    batch_size=_BATCH,
    num_samples=1,
    lr=_LR,
    kl_weight=0.2,
    kl_warmup=0.3,
    temperature=(1.0, 0.5),
)
_KL_WEIGHT = _SETTINGS.kl_weight / _ROWS
_LAYOUTS = {"contiguous": torch.contiguous_format, "channels last": torch.channels_last}


def _miniature(convolutional: bool) -> nn.Module:
    """Return the same kinds of layer, with few enough weights for the interpreter."""
    stem = [LWTAConv2d(1, 4, 1, competitors=2), nn.MaxPool2d(2)] if convolutional else []
    dense = LWTALinear(16, 4, competitors=2), LWTALinear(4, 10, competitors=1, relu=False)
    return SequentialNetwork((1, 4, 4), [*stem, nn.Flatten(), *dense])


def _step(network: type[nn.Module], column: str, form: str, settings: Settings) -> Contender:
    model = _miniature(network is LeNet5) if settings.is_rehearsal else network()
    for layer in model.layers:
        if isinstance(layer, GatedLayer):
            layer.gate_logits.data.normal_(0, 2)
            layer.log_std.data.normal_(-3, 0.5)
    rows = settings.batch if settings.is_rehearsal else _BATCH
    x = torch.rand(rows, 1, settings.image_size, settings.image_size).to(settings.device)
    y = torch.randint(10, (rows,)).to(settings.device)

    def new_run(cuda_graph: bool | None) -> Run:
        run = Run(
            copy.deepcopy(model).to(settings.device),
            CategoricalLikelihood(),
            _SETTINGS,
            rows=_ROWS,
            seed=0,
            cuda_graph=cuda_graph,
        )
        run.annealing.set(0.5)
        return run

    def step_of(run: Run) -> Callable[[], Tensor]:
        return lambda: torch.as_tensor(run.step_on(x, y, _LR))

    with fastsb.backend("reference"):
        reference = new_run(cuda_graph=False)
        expected = torch.stack([step_of(reference)() for _ in range(REFERENCE_DRAWS)])
    if column in CUDA_GRAPH:
        verify = partial(check_mean_loss, expected=expected)
        return repeated(lambda: step_of(new_run(CUDA_GRAPH[column])), verify, settings.steps)

    # fastsb keeps the winners' KL out of the loss that it returns, and the rivals do not.
    expected = expected + _KL_WEIGHT * float(reference.annealing.winner_kl())
    rival, mode = Eager(model).to(settings.device), MODES[column]
    temperature, kl_weight, rate = (x.new_tensor(v) for v in (0.5**0.5, _KL_WEIGHT, _LR))
    loss, images = mode.compile(rival, settings), x.to(memory_format=_LAYOUTS[form])
    step = training_step(
        lambda x, y: loss(x, y, temperature, kl_weight), [*rival.parameters()], decay=False
    )
    return repeated(
        lambda: partial(mode.capture(step, settings), images, y, rate),
        partial(check_mean_loss, expected=expected),
        settings.steps,
    )


# The compiler chooses the layout of convolutions by itself.
_FORMS = dict.fromkeys(CUDA_GRAPH, ("",)) | dict.fromkeys(MODES, ("contiguous",))
STEPS = (
    Job("An SB-LWTA step of LeNet-300-100", partial(_step, LeNet300), _FORMS),
    Job(
        "An SB-LWTA step of LeNet-5",
        partial(_step, LeNet5),
        _FORMS | dict.fromkeys(("eager", "graph"), tuple(_LAYOUTS)),
    ),
)
