"""Converting, compressing and exporting networks, and running what comes out."""

import copy
import functools
import io
import timeit
from pathlib import Path

import numpy as np
import torch
import torch_pruning
from torch import Tensor, nn

import fastsb
from bench import jobs
from bench.breadth._models import SIZES, Size, trained_mlp
from bench.breadth._registry import Pair, close, job, within
from bench.breadth.estimators import NEW_ROWS, command, fitted, labelled
from bench.rivals import inference, pruning
from fastsb.io import open_session
from fastsb.training import GaussianLikelihood, fit


@job("module", "`convert`", "Torch-Pruning's pruner", ((19, 2), (173, 11)))
def convert(size: tuple[int, int]) -> Pair:
    (width, depth), x = size, torch.randn(8, 5)
    blocks = (
        inference.Residual(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))
        for _ in range(depth)
    )
    model = nn.Sequential(nn.Linear(5, width), *blocks, nn.Linear(width, 1))

    def theirs() -> Tensor:
        network, importance = copy.deepcopy(model), torch_pruning.importance.MagnitudeImportance()
        torch_pruning.pruner.MetaPruner(network, x, importance, ignored_layers=[network[-1]])
        torch_pruning.utils.count_ops_and_params(network, x)
        return network(x)

    return lambda: fastsb.convert(model, x, max_flops=0.5).eval()(x), theirs


@torch.no_grad()
def measured_error(before: nn.Module, after: nn.Module, x: Tensor, y: Tensor) -> float:
    """Measure what the report of `compress` holds, and return the smaller model's RMSE."""
    for model in (before, after):
        error = float((model(x).flatten() - y.flatten()).square().mean().sqrt())
        torch.save(model.state_dict(), io.BytesIO())
        for rows in (1, 128):
            timeit.repeat(functools.partial(model, x[:rows]), number=1, repeat=30)
    return error


BY_HAND = "Pruning and measuring in PyTorch"


@job("module", "`compress` of a converted network", BY_HAND, SIZES, within(0.5))
def compress_converted(size: Size) -> Pair:
    (x, y), width = size.data(), 4 * size.width
    model = nn.Sequential(nn.Linear(size.features, width), nn.GELU(), nn.Linear(width, 1))
    gated = fastsb.convert(model, x[:8], max_flops=0.5)
    fit(gated, GaussianLikelihood(), x, y, epochs=5, progress=False)
    return (
        lambda: fastsb.compress(gated, (x, y), budget=None).report.after.error,
        lambda: measured_error(model, pruning.pruned(model, 0.5), x, y),
    )


@job("module", "`compress` of an `MLP`", BY_HAND, SIZES, within(0.02))
def compress_mlp(size: Size) -> Pair:
    model, _, x, y = trained_mlp(size)
    return (
        lambda: fastsb.compress(model, (x, y), budget=0.01).report.after.error,
        lambda: measured_error(model, inference.modules(model), x, y),
    )


@job("module", "A call of a compressed `MLP`", "A plain torch net", SIZES, close(0.2))
def compressed_call(size: Size) -> Pair:
    model, _, x, y = trained_mlp(size)
    small, plain = fastsb.compress(model, (x, y), budget=0.01), inference.modules(model)
    x = x[: 3 if size is SIZES[0] else None]
    return torch.no_grad()(lambda: small(x)), torch.no_grad()(lambda: plain(x))


@job("command", "`fastsb compress`", "`load`, `compress` and `save`", SIZES, within(0))
def compress_command(size: Size) -> Pair:
    model, _, x, y = trained_mlp(size)
    fastsb.save(model, "model")
    np.savez("rows.npz", x=x.numpy(), y=y.numpy())

    def ours() -> int:
        command("compress", "model", "--validation", "rows.npz", "-o", "ours")
        return Path("ours").stat().st_size

    def theirs() -> int:
        rows = np.load("rows.npz")
        fastsb.save(fastsb.compress(fastsb.load("model"), (rows["x"], rows["y"])), "theirs")
        return Path("theirs").stat().st_size

    return ours, theirs


class Draws(nn.Module):
    """Stored masks as one batch of samples."""

    def __init__(self, plain: nn.Sequential, samples: int) -> None:
        super().__init__()
        self.plain = plain
        self.masks = (torch.rand(len(plain) - 3, samples, 1, len(plain[0].weight)) < 0.99).float()

    def forward(self, x: Tensor) -> Tensor:
        h = self.plain[1](self.plain[0](x))
        for k, block in enumerate([*self.plain][2:-1]):
            h = h + self.masks[k] * block[2](block[1](block[0](h.flatten(0, -2)))).view(h.shape)
        return self.plain[-1](h)


def export_plain(model: nn.Module, x: Tensor) -> Tensor:
    """Export with a free axis of rows, and return the graph's outputs for `x`."""
    options = {"input_names": ["input"], "dynamic_shapes": ({0: "rows"},), "verbose": False}
    program = torch.onnx.export(model.eval(), (x,), **options)
    jobs.write_durably("theirs.onnx", program.model_proto.SerializeToString())
    return run_graph("theirs.onnx", x)()


def run_graph(path: str, x: Tensor) -> Pair:
    session, feed = open_session(Path(path).read_bytes()), {"input": x.numpy()}
    return lambda: session.run(None, feed)[0]


EXPORTER = "`torch.onnx.export` of a plain net"


@job("ONNX", "`export_onnx` of an `MLP`", EXPORTER, SIZES, close(0.05))
@job("ONNX", "`export_onnx` of 23 draws", EXPORTER, SIZES, close(0.3), samples=23)
def export(size: Size, samples: int | None = None) -> Pair:
    mlp, _, x, _ = trained_mlp(size)
    model, plain, x = mlp, inference.modules(mlp), x[:9]
    if samples:
        model = nn.Sequential(mlp.input, nn.LeakyReLU(), mlp.stack, mlp.head)
        plain = Draws(plain, samples)

    def ours() -> np.ndarray:
        fastsb.export_onnx(model, "ours.onnx", x, num_samples=samples)
        return run_graph("ours.onnx", x)()

    return ours, lambda: export_plain(plain, x)


@job("command", "`fastsb export`", EXPORTER, SIZES, close(0.05))
def export_command(size: Size) -> Pair:
    model, _, x, _ = trained_mlp(size)
    plain, x = inference.modules(model), x[:9]
    fastsb.save(model, "model")

    def ours() -> np.ndarray:
        command("export", "model", "-o", "ours.onnx", "--shape", str(size.features))
        return run_graph("ours.onnx", x)()

    return ours, lambda: export_plain(plain, x)


@job("ONNX", "Running an exported estimator", "`predict` in Python", NEW_ROWS)
def run_exported_estimator(rows: int) -> Pair:
    (model, _), (frame, _) = fitted(), labelled(rows, seed=1)
    fastsb.export_onnx(model, "ours.onnx")
    session = open_session(Path("ours.onnx").read_bytes())
    kinds = {port.name: object if "string" in port.type else float for port in session.get_inputs()}

    def ours() -> np.ndarray:
        feed = {name: frame[name].to_numpy(kind) for name, kind in kinds.items()}
        return session.run(["mean"], feed)[0]

    ours()  # onnxruntime allocates its memory in the first two calls.
    return ours, lambda: model.predict(frame)


@job("ONNX", "Running an exported `MLP`", EXPORTER, SIZES, close(0.05))
def run_exported(size: Size) -> Pair:
    model, _, x, _ = trained_mlp(size)
    fastsb.export_onnx(model, "ours.onnx", x[:9])
    export_plain(inference.modules(model), x[:9])
    x = x[: 3 if size is SIZES[0] else None]
    return run_graph("ours.onnx", x), run_graph("theirs.onnx", x)
