"""The training loop."""

import math
import os
import time
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fastsb import _checks
from fastsb.nn import (
    AnnealedModule,
    find_variational,
    learning_sticks,
    sample,
    start_training,
    warn_of_dead_layers,
)
from fastsb.training._checkpoint import Checkpointer, fingerprint, read
from fastsb.training._data import as_inputs, count_batches
from fastsb.training._depth_search import DepthSearch, can_search
from fastsb.training._expectation import predictive
from fastsb.training._likelihoods import Likelihood
from fastsb.training._replicas import Replicas
from fastsb.training._run import History, Run
from fastsb.training._seeding import restoring_torch
from fastsb.training._settings import DEFAULT_STEPS, Settings

_VALIDATION_SAMPLES = 16


def _check_pair(model: nn.Module, likelihood: Likelihood) -> None:
    _checks.module("model", model)
    if not isinstance(likelihood, Likelihood):
        raise TypeError(
            f"likelihood must be a GaussianLikelihood or CategoricalLikelihood, got {likelihood!r}"
        )


def _trial_draws(model: nn.Module, x: Tensor) -> Tensor:
    with restoring_torch(model, x.device):
        return sample(model, x[:2], 1, seed=0)


def _checked_rows(
    model: nn.Module, likelihood: Likelihood, x: Any, y: Any, prefix: str = ""
) -> tuple[Tensor, Tensor]:
    """Checked inputs and targets. A trial prediction finds any mismatch before training starts."""
    x = as_inputs(f"{prefix}x", x, model)
    if len(x) == 0:
        raise ValueError(f"{prefix}x must have at least one row, got shape {tuple(x.shape)}")
    y = likelihood._targets(f"{prefix}y", y, _trial_draws(model, x))
    if len(y) != len(x):
        raise ValueError(f"{prefix}y must have a row for each of the {len(x)} in x, got {len(y)}")
    return x, y


def _fingerprint(model: nn.Module, *tables: tuple[Tensor, Tensor] | None) -> str:
    """Targets count in the dtype of the model's outputs, as they have in every checkpoint."""
    pairs = [table for table in tables if table is not None]
    x, y = pairs[0]
    dtype = y.dtype
    if y.is_floating_point() and _checks.autocasting(x):
        dtype = _trial_draws(model, x).dtype
    return fingerprint(*(part for x, y in pairs for part in (x, y.to(dtype))))


def _epoch(run: Run, x: Tensor, y: Tensor) -> float:
    settings, epoch = run.settings, len(run.history.loss)
    rank, size = run.replicas.rank, run.replicas.size
    run.generators.seed(run.seed, epoch)
    order = torch.randperm(len(x), generator=run.generators.for_batches, device="cpu").to(x.device)
    if rank:  # the processes share the order, and each draws structures of its own
        run.generators.seed(run.seed, epoch, rank)
    batches = order.tensor_split(count_batches(len(x) // size, settings.batch_size))
    total = 0.0
    for i, rows in enumerate(batches):
        progress = (epoch + i / len(batches)) / settings.epochs
        lr = run.learning_rate(progress)
        run.annealing.set(progress)
        own = rows if size == 1 else rows[rank::size]
        own = run.depth_search.training_rows(own) if run.depth_search else own
        total += run.step(run.take(x, own), y.index_select(0, own), lr) * rows.numel()
        run.annealing.observe()
        if run.searching:
            run.step_depth_search()
    run.replicas.broadcast(run.model.buffers())
    return float(total) / len(x)


def _validate(run: Run, x: Tensor, y: Tensor) -> float:
    torch.clear_autocast_cache()
    predicted = predictive(run.model, run.likelihood, x, _VALIDATION_SAMPLES, run.seed)
    score = -float(predicted.log_prob(y).sum()) / len(x)
    return run.replicas.all_gather(score)[0]  # so that all stop at the same epoch


def _train(
    run: Run,
    rows: tuple[Tensor, Tensor],
    validation: tuple[Tensor, Tensor] | None,
    checkpointer: Checkpointer | None,
    *,
    interval: float,
    progress: bool | str | None,
) -> None:
    from tqdm import tqdm

    hidden = True if run.replicas.rank else None if progress is None else not progress
    label, done = progress if isinstance(progress, str) else None, len(run.history.loss)
    start_training(run.model)
    with tqdm(
        desc=label, total=run.settings.epochs, initial=done, unit="epoch", disable=hidden
    ) as bar:
        saved_at = time.monotonic()
        while not run.done:
            loss = _epoch(run, *rows)
            with nullcontext() if validation is None else run.as_it_would_end():
                score = None if validation is None else _validate(run, *validation)
                run.record(loss, score)
            due = time.monotonic() - saved_at >= interval
            if run.done or (checkpointer and due):
                run.check_weights()
                if checkpointer:
                    checkpointer.save()
                    saved_at = time.monotonic()
            note = "" if score is None else f", validation {score:.3f}"
            bar.set_postfix_str(f"loss {loss:.3f}{note}", refresh=False)
            bar.update()


def fit(
    model: nn.Module,
    likelihood: Likelihood,
    x: Any,
    y: Any,
    *,
    epochs: int | None = None,
    batch_size: int = 128,
    num_samples: int | None = None,
    optimizer: str = "adamw",
    lr: float | None = None,
    weight_decay: float = 0.05,
    momentum: float = 0.9,
    schedule: str = "cosine",
    kl_weight: float = 1.0,
    kl_warmup: float = 0.0,
    temperature: tuple[float, float] | None = (1.0, 0.5),
    depth_search: bool | None = None,
    validation: tuple[Any, Any] | None = None,
    patience: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_seconds: float = 30.0,
    progress: bool | str | None = None,
    seed: int | None = None,
    distributed: bool | None = None,
    cuda_graph: bool | None = None,
) -> History:
    """Trains `model` and `likelihood` in place on the negative ELBO, and leaves them in eval().

    A part that is frozen (no parameter requires a gradient) and in eval() stays in eval(), so its
    batch-norm statistics do not change. So does a norm layer that alone was put in eval().

    Args:
        model: Any module from (B, ...) to (B, outputs); see `fastsb.sample` for how it is called.
        likelihood: `GaussianLikelihood()` or `CategoricalLikelihood()`.
        x: Inputs, as a tensor or an array with rows on the first axis.
        y: Targets: (rows,) or (rows, outputs) numbers, or (rows,) class numbers.
        epochs: By default, as many as make 3,000 steps.
        batch_size: Each epoch is cut into batches of nearly equal size, at most about this.
        num_samples: Structures drawn for each step: by default 5, or 1 with SB-LWTA layers.
            The compression baselines have the defaults of those layers.
        optimizer: "adamw" or "sgd". Either updates only the layers that a step reached.
        lr: The initial learning rate: by default 0.01, or 0.002 with SB-LWTA layers. Their
            variances, gates and sticks learn ten times faster.
        weight_decay: On weight matrices: decoupled for AdamW, an L2 term for SGD. SB-LWTA
            layers have their prior instead.
        momentum: Of SGD.
        schedule: "cosine" decay to zero, or "constant".
        kl_weight: Multiplies every KL term. SB-LWTA layers prune more as it grows.
        kl_warmup: The share of the run over which the KL's weight rises linearly from zero.
        temperature: The first and last temperature of SB-LWTA layers, annealed geometrically. None
            leaves each layer its own.
        depth_search: Make the depth follow the data, as `fastsb.DepthScheduler` does, with a fifth
            of the rows held out for the first 40% of the steps. False trains on the paper's
            objective. By default True, but a checkpoint goes on as it was started.
        validation: (x, y) to score after each epoch.
        patience: Stop after this many epochs without a better validation score, and end with the
            weights of the best epoch.
        checkpoint: A file to save the run in. If it exists, the run resumes from it; one that is
            damaged, or of other settings, data or another model, is refused.
        checkpoint_seconds: Save at the end of an epoch if this long has passed, and at the end.
        progress: Show a bar; by default only on a terminal. A string shows it with that label.
        seed: Fixes the batches and the draws. Torch's generator is seeded only for a model with
            other random layers or code of its own, and is left as it was.
        distributed: Share the work between the processes of a torchrun job or a process group; by
            default, whenever there is one. Each passes all the data and takes `batch_size` rows of
            a step. The first writes the checkpoint and shows the bar.
        cuda_graph: Replay the step from a CUDA graph. By default, if the model is made of torch's
            and fastsb's own modules, has no hooks and never waits for the GPU. True vouches that
            the forward pass does the same work each time; its Python code then runs only at first.

    Raises:
        FloatingPointError: If training diverges. The last checkpoint is left as it was.
    """
    _check_pair(model, likelihood)
    progress = _checks.progress(progress)
    x, y = _checked_rows(model, likelihood, x, y)
    if validation is not None:
        _checks.xy_pair("validation", validation)
        validation = _checked_rows(model, likelihood, validation[0], validation[1], "validation ")
    elif patience is not None:
        raise ValueError(f"patience={patience} needs held-out rows; pass validation=(x, y)")
    batch_size = _checks.integer("batch_size", batch_size)
    replicas = Replicas(distributed, x.device)
    _checks.integer("the number of rows for each process", len(x) // replicas.size)
    if epochs is None:
        epochs = math.ceil(DEFAULT_STEPS / count_batches(len(x) // replicas.size, batch_size))
    epochs = _checks.integer("epochs", epochs)
    steps = epochs * count_batches(len(x) // replicas.size, batch_size)
    path = None if checkpoint is None or replicas.rank else Path(checkpoint)
    saved = read(path) if path and path.exists() else None
    if depth_search is None:
        depth_search = replicas.all_gather(saved is None or "depth_search" in saved[0]["run"])[0]
    depth_search = _checks.boolean("depth_search", depth_search)
    defaults = {"num_samples": 5, "lr": 1e-2}
    for module in find_variational(model):
        defaults.update(module._fit_defaults)
    settings = Settings(
        epochs=epochs,
        batch_size=batch_size,
        num_samples=int(defaults["num_samples"]) if num_samples is None else num_samples,
        lr=defaults["lr"] if lr is None else lr,
        optimizer=optimizer,
        weight_decay=weight_decay,
        momentum=momentum,
        schedule=schedule,
        patience=patience,
        kl_weight=kl_weight,
        kl_warmup=kl_warmup,
        temperature=temperature if find_variational(model, AnnealedModule) else None,
        depth_search=depth_search and can_search(model, rows=len(x), steps=steps),
    )
    interval = _checks.number("checkpoint_seconds", checkpoint_seconds, 0.0)
    likelihood = likelihood.to(x.device)
    options: Any = {"seed": _checks.seed(seed), "replicas": replicas, "cuda_graph": cuda_graph}
    data = _fingerprint(model, (x, y), validation) if path or replicas.size > 1 else ""
    with ExitStack() as cleanup:
        if settings.depth_search:
            search = DepthSearch(
                model, likelihood, (x, y), settings, steps=steps, replicas=replicas
            )
            options["depth_search"] = search
            cleanup.callback(search.close)
        else:
            for sticks in learning_sticks(model):
                sticks.set_objective()
        run = Run(model, likelihood, settings, rows=len(x), **options)
        checkpointer = Checkpointer(run, path, data, x) if path else None
        if checkpointer and saved:
            checkpointer.resume(*saved, adopt_seed=seed is None)
        elif checkpointer:
            checkpointer.save()  # a path that cannot be written fails now, not after the work
        del saved
        run.synchronise(data)
        cleanup.callback(torch.clear_autocast_cache)  # an enclosing block keeps its old weights
        with restoring_torch(run.modules, x.device), torch.enable_grad():
            _train(run, (x, y), validation, checkpointer, interval=interval, progress=progress)
        run.finish()
    warn_of_dead_layers(model)
    return run.history


def predict(
    model: nn.Module, likelihood: Likelihood, x: Any, *, num_samples: int = 100, seed: int = 0
) -> Any:
    """The predictive distribution for each row of `x`, mixed over sampled structures.

    It is a `GaussianMixture` for a regression and a `torch.distributions.Categorical` for classes.
    A DUN's depths and an ensemble's members are summed over exactly, whatever `num_samples` is.
    """
    _check_pair(model, likelihood)
    return predictive(model, likelihood, as_inputs("x", x, model), num_samples, seed)
