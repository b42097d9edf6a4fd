"""A training step of `ConvNet`, and `sample` of it."""

import copy
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fastsb
from bench.gpu.contenders import MODES, FixedDepthLoss, pooled_channels_last, training_step
from bench.gpu.jobs._common import (
    CUDA_GRAPH,
    FASTSB,
    REFERENCE_DRAWS,
    Job,
    check_against_reference,
    check_mean_loss,
    repeated,
)
from bench.gpu.settings import Settings
from bench.gpu.timing import Contender, check_close
from fastsb import training
from fastsb.experiments import _eager
from fastsb.models import ConvNet

_ROWS = 48_000
_LR = 1e-9  # The model stays as it is, so every step has the same expected loss.
_STACKS = {
    "loop, channels last": (None, torch.channels_last),
    "groups, channels last": (_eager.conv_batched, torch.channels_last),
    "images, contiguous": (_eager.conv_batched, torch.contiguous_format),
    "images, channels last": (pooled_channels_last, torch.channels_last),
}
_ONE_BY_ONE, _TOGETHER = "one structure at a time", "all structures at once"


def _model_and_images(count: int, settings: Settings) -> tuple[ConvNet, Tensor]:
    """The first layers are nearly all on and the rest are off, as after training on MNIST."""
    model = ConvNet(width=settings.channels, max_depth=min(settings.max_depth, 10))
    model.stack.sticks.open(settings.depth)
    with torch.no_grad():
        model.stack.sticks.log_b[settings.depth] = 12.0
        model.stack.gain.uniform_(0.5, 1.0)
    images = torch.randn(count, 1, settings.image_size, settings.image_size)
    return model.to(settings.device), images.to(settings.device)


def _step(column: str, form: str, settings: Settings) -> Contender:
    model, x = _model_and_images(settings.batch, settings)
    y, likelihood = torch.randint(10, (len(x),)).to(x.device), training.CategoricalLikelihood()
    options = training.Settings(epochs=1, batch_size=len(x), num_samples=settings.samples, lr=_LR)

    def fastsb_step(cuda_graph: bool | None) -> Callable[[], Tensor]:
        run = training.Run(
            copy.deepcopy(model), likelihood, options, rows=_ROWS, seed=0, cuda_graph=cuda_graph
        )
        return lambda: torch.as_tensor(run.step_on(x, y, _LR))

    with fastsb.backend("reference"), torch.no_grad():
        losses = [likelihood(model(x, settings.samples), y) for _ in range(REFERENCE_DRAWS)]
        expected = torch.stack(losses) + fastsb.kl_loss(model, _ROWS)
    verify = partial(check_mean_loss, expected=expected)
    if column in CUDA_GRAPH:
        return repeated(partial(fastsb_step, CUDA_GRAPH[column]), verify, settings.steps)

    (stack, layout), mode = _STACKS[form], MODES[column]
    trainer = _eager.EagerImageTrainer(
        model, layout=layout, rows=_ROWS, num_samples=settings.samples, lr=_LR, stack=stack
    )
    for weight, *_ in trainer.layers:
        weight.data = weight.data.contiguous(memory_format=layout)
    loss = FixedDepthLoss(trainer, mode, settings)
    check_against_reference(loss, model, likelihood, x, y)
    step, rate = training_step(loss, loss.parameters), x.new_tensor(_LR)
    return repeated(
        lambda: partial(mode.capture(step, settings), x, y, rate), verify, settings.steps
    )


def _folded_norm(layer: nn.Module) -> tuple[Tensor, Tensor]:
    state = layer.state_dict()
    gain, seen = state["gain"] * (state["running_var"] + 1e-5).rsqrt(), state["running_count"] > 0
    return gain * seen, (state["shift"] - gain * state["running_mean"]) * seen


def _sample(column: str, form: str, settings: Settings) -> Contender:
    """The rivals get the masks and the folded batch norms for free, and share the first layer."""
    model, x = _model_and_images(2 * settings.batch, settings)
    drawn = []
    with fastsb.backend("reference"), torch.no_grad():
        model(x[:16], settings.samples)  # This gives the batch norms their running statistics.
        observed = copy.deepcopy(model.eval().requires_grad_(False))
        observed.stack.sticks.register_forward_hook(lambda _, __, masks: drawn.append(masks))
        expected = fastsb.sample(observed, x, settings.structures, seed=0, chunk_size=16)

    def verify(results: list[Tensor]) -> None:
        check_close("the logits", results[-1], expected, 1e-2)

    count = max(settings.steps // 2, 1)
    if column == FASTSB:
        sample = partial(fastsb.sample, model, x, settings.structures, seed=0)
        return repeated(lambda: sample, verify, count)

    depth, mode = settings.depth, MODES[column]
    gains, shifts = (values[:depth] for values in _folded_norm(model.stack))
    dense_gain, dense_shift = _folded_norm(model.dense)
    filters = [w.contiguous(memory_format=torch.channels_last) for w in model.stack.weight[:depth]]
    biases = model.stack.bias.unbind()

    def branch(h: Tensor, layer: int) -> Tensor:
        """Map states (S, B, H, W, M) to the layer's activations."""
        y = F.conv2d(h.flatten(0, 1).movedim(-1, 1), filters[layer], biases[layer], padding=1)
        return F.leaky_relu_(y).movedim(1, -1).reshape(h.shape)

    def enter(x: Tensor) -> tuple[Tensor, Tensor]:
        h = _eager._enter(x, model.input.weight, model.input.bias, torch.channels_last)
        h = h.movedim(1, -1)[None]
        return h, branch(h, 0)

    def pool(h: Tensor, first_branch: Tensor, scales: Tensor, offsets: Tensor) -> Tensor:
        for layer in range(depth):
            y = branch(h, layer) if layer else first_branch
            h = torch.addcmul(h, y, scales[:, layer]).add_(offsets[:, layer])
        return h.mean((2, 3))

    enter, pool = mode.compile(enter, settings), mode.compile(pool, settings)

    @torch.no_grad()
    def predict(x: Tensor, masks: Tensor) -> Tensor:
        group, entered = 1 if form == _ONE_BY_ONE else len(masks), enter(x)
        parts = ((v * masks)[:, :, None, None, None].split(group) for v in (gains, shifts))
        h = torch.cat([pool(*entered, *part) for part in zip(*parts, strict=True)])
        y = F.leaky_relu_(F.linear(h, model.dense.weight, model.dense.bias))
        return model.head(h + torch.addcmul(dense_shift, y, dense_gain))

    masks = drawn[0][:, :depth].contiguous()
    return repeated(lambda: partial(mode.capture(predict, settings), x, masks), verify, count)


STEP = Job(
    "A training step of `ConvNet`",
    _step,
    dict.fromkeys(CUDA_GRAPH, ("",))
    | {name: [*_STACKS][2:] if mode.compiled else [*_STACKS][:3] for name, mode in MODES.items()},
)
SAMPLE = Job(
    "`sample` of `ConvNet`",
    _sample,
    {FASTSB: ("",)} | dict.fromkeys(MODES, (_TOGETHER, _ONE_BY_ONE)),
)
