"""The study's runs. Each makes one model and scores it once."""

import functools
import time
from pathlib import Path

import torch
from torch import nn

import fastsb
from bench.refit import rivals
from bench.refit.tasks import BUILDERS, Run, Task
from fastsb._structure import count_flops, flop_rows
from fastsb.experiments.runner import Job, JobState
from fastsb.io import open_session

START, OURS, DISTILLED = "the original", "fastsb", "fastsb, distilled"
DROPPED, TORCH_PRUNING, MAGNITUDE = "best blocks dropped", "Torch-Pruning", "magnitude"
_BLOCKS = {"DistilBERT": "distilbert.transformer.layer", "distilgpt2": "transformer.h"}
_ROWS_TO_CHOOSE_BLOCKS = 64
# Each run has a method, a share of the blocks' FLOPs, the calibration rows and the epochs.
RUNS = {
    "DistilBERT": [
        (START, 1.0, 0, 0),
        *((OURS, share, 500, 0) for share in (0.5, 0.25)),
        (DISTILLED, 0.175, 3000, 2),
        (DISTILLED, 0.11, 6920, 2),
        *((DROPPED, kept / 6, 500, 0) for kept in (4, 3)),
        *((TORCH_PRUNING, share, 500, 0) for share in (0.75, 0.5)),
    ],
    "MiniLM": [(START, 1.0, 0, 0), (OURS, 0.5, 2000, 0)],
    "ResNet-18": [(START, 1.0, 0, 0), (OURS, 0.5, 16_384, 0), (DISTILLED, 0.5, 16_384, 4)],
    "distilgpt2": [
        (START, 1.0, 0, 0),
        (OURS, 0.8, 500, 0),
        (DROPPED, 5 / 6, 500, 0),
        (MAGNITUDE, 0.8, 500, 0),
    ],
}


@functools.lru_cache(maxsize=1)
def task_named(name: str, development: bool, folder: Path) -> Task:
    return BUILDERS[name](development, folder)


def in_onnxruntime(path: Path) -> Run:
    session = open_session(path.read_bytes())

    def run(**inputs: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(session.run(None, {k: v.numpy() for k, v in inputs.items()})[0])

    return run


def graph_path(folder: Path, settings: dict[str, object], int8: bool) -> Path:
    return folder / f"{settings['method']}-{settings['share']:.2f}{'-int8' * int8}.onnx"


def _shrunk(name: str, task: Task, method: str, share: float, rows: int, epochs: int) -> nn.Module:
    if method == START:
        return task.model
    model, x = task.model, task.inputs(rows)
    if method == DROPPED:
        few = task.inputs(_ROWS_TO_CHOOSE_BLOCKS)
        return rivals.best_blocks_dropped(model, _BLOCKS[name], round(6 * (1 - share)), few)
    if method in (TORCH_PRUNING, MAGNITUDE):
        return (rivals.magnitude_pruned if method == MAGNITUDE else rivals.torch_pruned)(
            model, share, x
        )
    if name == "distilgpt2":  # Half of its FLOPs are in the last layer, which cannot shrink.
        whole, body = (count_flops(m, flop_rows(x)) for m in (model, model.transformer))
        share = 1 - (1 - share) * body / whole
    return fastsb.compress(model, calibration=x, max_flops=share, epochs=epochs, seed=0)


def _run(settings: dict[str, object], seed: int, state: JobState) -> dict[str, float]:
    name, folder = settings["task"], state.folder.parents[1]
    task, start = task_named(name, settings["development"], folder), time.perf_counter()
    small = _shrunk(name, task, *(settings[key] for key in ("method", "share", "rows", "epochs")))
    result, x = {"seconds": time.perf_counter() - start}, task.inputs(32)
    result["flops"] = count_flops(small, flop_rows(x)) / count_flops(task.model, flop_rows(x))
    if not task.rows:
        return result | {"score": task.score(small)}
    for int8, key in ((False, "score"), (True, "int8 score")):
        path = graph_path(folder, settings, int8)
        fastsb.export_onnx(small, path, x, int8=int8)
        result[key] = task.score(in_onnxruntime(path))
    return result


def jobs(name: str, development: bool) -> list[Job]:
    keys, common = ("method", "share", "rows", "epochs"), {"task": name, "development": development}
    each = (common | dict(zip(keys, run, strict=True)) for run in RUNS[name])
    return [Job("refit", _run, settings, 0, label=name, epochs=1) for settings in each]
