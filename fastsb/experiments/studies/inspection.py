"""What the image study reads from a network: its costs (E.5), uncertainty (E.6) and maps (E.8)."""

import base64
import copy
import functools
import itertools
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Categorical

from fastsb._types import AnyModule, JsonObject
from fastsb.experiments._eager import EagerImageTrainer, conv_batched, predict_images
from fastsb.experiments.studies.fitting import Fitted, RunConfig, TrainingSet, train

Result = TypeVar("Result")

BATCH, _STEPS = 256, 8
_LAYOUTS = torch.channels_last, torch.contiguous_format
REJECTED = np.arange(20) / 20  # A rejection curve is read at these shares of the images.
_SHOWN_MAPS = 12


def timed(device: str, work: Callable[[], Result]) -> tuple[Result, float]:
    """Return the result and its seconds.

    On a CPU they are process time, to which other jobs do not add.
    """

    def clock() -> float:
        if device == "cpu":
            return time.process_time()
        torch.cuda.synchronize(device)
        return time.perf_counter()

    start = clock()
    return work(), clock() - start


def _first(train_set: TrainingSet, steps: int) -> TrainingSet:
    part = copy.copy(train_set)
    part.x, part.y = train_set.x[: steps * BATCH], train_set.y[: steps * BATCH]
    return part


def epoch_seconds(fitted: Fitted, config: RunConfig) -> float:
    """Estimate the seconds of an epoch from a few steps of a copy of the model, after one step of
    warm-up.
    """
    train_set, model = fitted.train_set, copy.deepcopy(fitted.model)
    options: JsonObject = {"epochs": 1, "batch_size": BATCH, "patience": None}
    train(_first(train_set, 1), config, 0, model, **options)
    part = _first(train_set, _STEPS)
    _, seconds = timed(train_set.device, lambda: train(part, config, 0, model, **options))
    return seconds * len(train_set.y) / len(part.y)


def eager_seconds(
    fitted: Fitted, config: RunConfig, test_rows: int, samples: int
) -> dict[str, float]:
    """Return the seconds of the adaptive network in plain PyTorch, in the form that is quickest on
    one batch.
    """
    train_set, model, fit = fitted.train_set, fitted.model, config["fit"]
    part = _first(train_set, _STEPS)
    batches = [*zip(part.x.split(BATCH), part.y.split(BATCH), strict=True)]

    def per_row(forms: Sequence[Callable[..., object]]) -> float:
        def run(form: Callable[..., object], count: int) -> float:
            torch.manual_seed(0)  # Every form gets the same structures.
            return timed(train_set.device, lambda: [form(*batch) for batch in batches[:count]])[1]

        best = min(forms, key=lambda form: min(run(form, 1), run(form, 1)))
        return run(best, _STEPS) / len(part.y)

    def predict(layout: torch.memory_format, x: torch.Tensor, _: torch.Tensor) -> None:
        predict_images(model, x, masks, layout)

    torch.manual_seed(0)
    masks = model.stack.sticks(samples)
    options = {"rows": len(train_set.y), "num_samples": fit["num_samples"], "lr": fit["lr"]}
    forms = itertools.product((None, conv_batched), _LAYOUTS)
    steps = [
        EagerImageTrainer(model, stack=s, layout=memory_format, **options).step
        for s, memory_format in forms
    ]
    predictions = [functools.partial(predict, memory_format) for memory_format in _LAYOUTS]
    return {
        "epoch_seconds": per_row(steps) * len(train_set.y),
        "prediction_seconds": per_row(predictions) * test_rows,
    }


def uncertainty(
    in_distribution: Categorical, y: Tensor, out_of_distribution: Categorical
) -> JsonObject:
    """Return how well the predictive entropy tells foreign images from familiar ones, and the
    accuracy on both together once the most uncertain are rejected. Every answer to a foreign image
    is wrong.
    """
    from sklearn.metrics import roc_auc_score

    # In float32 the entropies of confident predictions would tie.
    logits = torch.cat([in_distribution.logits, out_of_distribution.logits]).double().cpu()
    entropy, count = Categorical(logits=logits).entropy().numpy(), len(y)
    correct = np.zeros(len(entropy))
    correct[:count] = (logits[:count].argmax(1) == y.cpu()).numpy()
    kept = np.maximum(np.rint((1 - REJECTED) * len(entropy)).astype(int), 1)
    return {
        "auroc": float(roc_auc_score(np.arange(len(entropy)) >= count, entropy)),
        "rejection": (correct[entropy.argsort(kind="stable")].cumsum()[kept - 1] / kept).tolist(),
        "familiar_share": count / len(entropy),
    }


def _expected_masks(stack: AnyModule) -> Tensor:
    """Return the expected masks, with shape (layers in use, M)."""
    if not hasattr(stack, "sticks"):
        return stack.expected_masks().expand(stack.depth, stack.width)
    return stack.sticks(None)[0, : max(stack.sticks.depth(), 1)]


@torch.no_grad()
def maps_in_use(model: AnyModule) -> dict[str, float]:
    """Return the feature maps that one pass computes, in the last layer and in all.

    The adaptive method skips the maps that a draw drops. Dropout is counted at its mean, as in the
    supplement.
    """
    masks = _expected_masks(model.stack)
    used = (masks if hasattr(model.stack, "sticks") else masks > 0).sum(1)
    return {"last_maps": float(used[-1]), "all_maps": float(used.sum())}


@torch.no_grad()
def last_maps(model: AnyModule, image: Tensor) -> JsonObject:
    """Return what the last layer in use adds for one image (1, C, H, W), each map spread over 0 to
    255.

    These are the maps that vary most, and no more of them than a pass computes.
    """
    stack, used = model.stack, _expected_masks(model.stack)
    masks = used.new_zeros(2, *stack.weight.shape[:2])
    masks[0, : len(used)], masks[1, : len(used) - 1] = used, used[:-1]
    after, before = stack._run_layers(model._stem(image), masks)
    maps = (after - before)[0].cpu()
    count = min(max(round(maps_in_use(model)["last_maps"]), 1), _SHOWN_MAPS)
    maps = maps[maps.std((1, 2)).argsort(descending=True)[:count]]
    maps = maps - maps.amin((1, 2), keepdim=True)
    levels = (255 * maps / maps.amax((1, 2), keepdim=True).clamp(min=1e-30)).round().byte()
    return {"side": maps.shape[-1], "bytes": base64.b64encode(levels.numpy().tobytes()).decode()}
