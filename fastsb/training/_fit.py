"""`fit` and `predict`: their checks and defaults. `_block_loop.py` has the loop."""

import math
import os
from contextlib import ExitStack
from pathlib import Path

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.utils.data import DataLoader

from fastsb import _checks
from fastsb._types import Options, Predictive
from fastsb.kernels import rationing_torch_threads
from fastsb.nn import (
    AnnealedModule,
    Inputs,
    Sticks,
    adopt_stored_layouts,
    drawing_winners,
    find_variational,
    members_of,
    warn_of_dead_layers,
)
from fastsb.training._batch_norm import (
    batch_norms,
    norms_without_usable_batches,
)
from fastsb.training._block_loop import train
from fastsb.training._boundaries import find_boundaries
from fastsb.training._checkpoint import Checkpointer, read
from fastsb.training._course import Course, has_course
from fastsb.training._cross_fit import CrossFitRows, CrossFitSource
from fastsb.training._data import as_inputs
from fastsb.training._expectation import predictive
from fastsb.training._likelihood import Likelihood
from fastsb.training._loaders import open_source
from fastsb.training._old_data import predates_held_out_rows
from fastsb.training._reader import is_dataset
from fastsb.training._replicas import Replicas
from fastsb.training._run import History, Run
from fastsb.training._seeding import restoring_generators
from fastsb.training._settings import DEFAULT_STEPS, Settings
from fastsb.training._sources import DEFAULT_BATCH_SIZE, ArraySource, PairChecker, Source
from fastsb.training._threads import LayerSizes
from fastsb.training._trained_with import note_likelihood
from fastsb.training._units import Units
from fastsb.training._validation import Validation


def _check_pair(model: nn.Module, likelihood: Likelihood) -> None:
    _checks.module("model", model)
    if not isinstance(likelihood, Likelihood):
        raise TypeError(
            f"likelihood must be a GaussianLikelihood, a CategoricalLikelihood or another "
            f"fastsb.training.Likelihood, got {likelihood!r}; for a loss of your own, subclass that"
        )


def _check_data(x: Inputs, y: Inputs, batch_size: int) -> None:
    if y is not None and is_dataset(x):
        raise TypeError(
            f"y must be left out when x is a {type(x).__name__}, which yields the targets; got a "
            f"{type(y).__name__}. Pass held-out rows as validation="
        )
    if isinstance(x, DataLoader) and batch_size not in (DEFAULT_BATCH_SIZE, x.batch_size):
        raise ValueError(
            f"batch_size must be the DataLoader's, {x.batch_size}, got {batch_size}; leave it out"
        )


@rationing_torch_threads()
def fit(
    model: nn.Module,
    likelihood: Likelihood,
    x: Inputs,
    y: Inputs = None,
    *,
    groups: ArrayLike | None = None,
    epochs: int | None = None,
    batch_size: int = DEFAULT_BATCH_SIZE,
    dataset_size: int | None = None,
    num_samples: int | None = None,
    optimizer: str = "adamw",
    lr: float | None = None,
    weight_decay: float = 0.05,
    decay_all: bool = False,
    momentum: float = 0.9,
    schedule: str = "cosine",
    kl_weight: float | None = None,
    kl_warmup: float | None = None,
    temperature: tuple[float, float] | None = (1.0, 0.5),
    depth_search: bool | None = None,
    validation: Inputs = None,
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
    Batch norm also keeps to its running statistics on batches of very few rows, and on a loader
    whose batches differ systematically, as those of sorted rows do.

    The data may be in any units. Training sees them standardised, and the model's first and last
    layers then take the conversion into their weights.

    Args:
        model: Any module; see `fastsb.sample` for how it is called. fastsb's likelihoods score its
            output (B, outputs) or that for each token or pixel. Of several outputs they score the
            one called "logits", or else the first.
        likelihood: `GaussianLikelihood()`, `CategoricalLikelihood()` or any other `Likelihood`.
        x: Inputs: a tensor or an array with rows on the first axis, or a tuple (positional) or a
            mapping (keywords) of those, where a list may also have an item for each row. Or a
            Dataset or a DataLoader of pairs (inputs, target), iterable or not. A DataLoader is only
            iterated, and its batches are moved to the model's device. `fastsb.Shared` marks an
            input without rows, such as a graph.
        y: Targets: (rows,) or (rows, outputs) numbers, or (rows,) class numbers, with further
            axes for tokens or pixels. None for a Dataset or a DataLoader.
        groups: A label for each row, such as its patient. A group is held out as a whole, so the
            results describe new groups. Without it, only the copies of a row stay together.
        epochs: By default, as many as make 3,000 steps.
        batch_size: Each epoch is cut into batches of nearly equal size, at most about this.
            A DataLoader has its own. If the rows depend on each other, the default is all of them.
        dataset_size: The number of training rows, which weighs the KL. An iterable dataset without
            a length is otherwise read once to count them, and an endless one needs it.
        num_samples: Structures drawn for each step: by default 5, or 1 with gates and for
            each member of an `Ensemble`.
            The compression baselines count as having gates, here and for `lr`.
        optimizer: "adamw" or "sgd". Either updates only the layers that a step reached.
        lr: The initial learning rate: by default 0.01, or 0.002 with gates, or 0.0001 for a
            converted model with attention. Variances, gates and sticks learn ten times faster.
        weight_decay: On weight matrices: decoupled for AdamW, an L2 term for SGD. SB-LWTA
            layers have their prior instead.
        decay_all: Decay every parameter, including the biases, the gains and the sticks, as a
            torch optimiser does when it is given `model.parameters()`.
        momentum: Of SGD.
        schedule: "cosine" decay to zero, or "constant".
        kl_weight: Multiplies every KL term. SB-LWTA layers prune more as it grows. By default it
            is 1, or 0.2 with such layers, and a checkpoint goes on with the value that it has.
        kl_warmup: The share of the run over which the KL's weight rises linearly from zero. By
            default it is 0, or 0.3 with SB-LWTA layers, or that of a checkpoint.
        temperature: The first and last temperature of SB-LWTA layers, annealed geometrically. None
            leaves each layer its own.
        depth_search: Let held-out rows choose the depth, the dropout, and the likelihood's noise
            scale or temperature. Up to a fifth of the rows join only for the last fifth of the
            steps. False trains on all rows with the paper's objective. By default it is True, but a
            checkpoint goes on as it was started.
        validation: (x, y), a Dataset or a DataLoader to score after each epoch.
        patience: Stop after this many epochs without a better validation score, and end with the
            weights of the best epoch. Epochs in which a converted model still shrinks do not count.
        checkpoint: A file to save the run in. If it exists, the run resumes from it; one that is
            damaged, or of other settings, data or another model, is refused.
        checkpoint_seconds: Save after any step once this long has passed, and at the end.
        progress: Show a bar; by default only on a terminal. A string shows it with that label.
        seed: Fixes the batches and the draws. The global generators of torch, NumPy and Python are
            seeded only for a loader, or for a model with other random layers or code of its own,
            and are left as they were.
        distributed: Share the work between the processes of a torchrun job or a process group; by
            default, whenever there is one. Each passes all the data and takes `batch_size` rows of
            a step. The first writes the checkpoint and shows the bar.
        cuda_graph: Replay the step from a CUDA graph. By default, if the model is made of torch's
            and fastsb's own modules, has no hooks and never waits for the GPU. True vouches that
            the forward pass does the same work each time; its Python code then runs only at first.

    Raises:
        ValueError: If the data are far from standard units, and the model cannot convert them.
        FloatingPointError: If training diverges. The last checkpoint is left as it was.

    Examples:
        >>> x, y = fastsb.datasets.periodic(500)
        >>> net, likelihood = fastsb.models.MLP(1), fastsb.training.GaussianLikelihood()
        >>> len(fastsb.training.fit(net, likelihood, x, y, epochs=20, seed=0).loss)
        20
    """
    _check_pair(model, likelihood)
    progress = _checks.progress(progress)
    batch_size = _checks.integer("batch_size", batch_size)
    _check_data(x, y, batch_size)
    if dataset_size is not None:
        dataset_size = _checks.integer("dataset_size", dataset_size, 1, 2**63 - 1)
    if validation is None and patience is not None:
        raise ValueError(f"patience={patience} needs held-out rows; pass validation=(x, y)")
    device = next(model.parameters(), torch.empty(0)).device
    replicas = Replicas(distributed, device)
    path = None if checkpoint is None or replicas.rank else Path(checkpoint)
    records, given_validation = replicas.all_gather(path is not None)[0], validation

    def open_data(units: Units | None) -> tuple[Source, Validation | None]:
        check, scored = PairChecker(model, likelihood, units=units), None
        if isinstance(x, CrossFitRows):
            return CrossFitSource(x, check, batch_size, replicas), None
        arrays = None if y is None else ArraySource(x, y, check, batch_size, replicas, groups)
        if given_validation is not None:
            validation_check = PairChecker(model, likelihood, "validation ", units)
            scored = Validation(given_validation, validation_check, batch_size, records)
        return arrays or open_source(
            x,
            check,
            batch_size=batch_size,
            rows=dataset_size,
            validation=scored,
            replicas=replicas,
            records=records,
            groups=groups,
        ), scored

    source, validation = open_data(None)
    saved = read(path) if path and path.exists() else None
    if saved:
        adopt_stored_layouts(model, saved[1], "model.")
    likelihood = likelihood.to(device)
    boundaries = find_boundaries(model, likelihood, source, replicas, saved and saved[0]["units"])
    if boundaries:
        source, validation = open_data(boundaries.units)
    rows = dataset_size or source.rows
    epochs = math.ceil(DEFAULT_STEPS / source.steps) if epochs is None else epochs
    epochs = _checks.integer("epochs", epochs)
    steps = epochs * source.steps
    if depth_search is None:
        depth_search = replicas.all_gather(saved is None or "depth_search" in saved[0]["run"])[0]
    depth_search = _checks.boolean("depth_search", depth_search)
    depth_search = depth_search and not (saved and predates_held_out_rows(saved[0], model))
    defaults = {"num_samples": 5 if len(members_of(model)) == 1 else 1, "lr": 1e-2}
    for module in find_variational(model):
        defaults.update(module._fit_defaults)
    kl_defaults = saved[0]["run"] if saved else defaults
    kl_schedule = kl_defaults.get("kl_weight", 1.0), kl_defaults.get("kl_warmup", 0.0)
    default_kl_weight, default_kl_warmup = replicas.all_gather(kl_schedule)[0]
    settings = Settings(
        epochs=epochs,
        batch_size=source.batch_size,
        num_samples=int(defaults["num_samples"]) if num_samples is None else num_samples,
        lr=defaults["lr"] if lr is None else lr,
        optimizer=optimizer,
        weight_decay=weight_decay,
        decay_all=decay_all,
        momentum=momentum,
        schedule=schedule,
        patience=patience,
        kl_weight=default_kl_weight if kl_weight is None else kl_weight,
        kl_warmup=default_kl_warmup if kl_warmup is None else kl_warmup,
        temperature=temperature if find_variational(model, AnnealedModule) else None,
        depth_search=depth_search and has_course(model, likelihood, steps),
    )
    interval = _checks.number("checkpoint_seconds", checkpoint_seconds, 0.0)
    options: Options = {"seed": _checks.seed(seed), "replicas": replicas, "cuda_graph": cuda_graph}
    if settings.depth_search or batch_norms(model):
        source.survey(epochs)
    settings.depth_search = settings.depth_search and source.can_hold_out()
    options["typical_rows"] = source.typical_rows
    options["fixed_norms"] = norms_without_usable_batches(model, source)
    options["cross_fit"] = cross_fit = isinstance(source, CrossFitSource)
    options["only_tensors"] = cross_fit or all(isinstance(t, Tensor) for t in source.example)
    has_started = False
    with ExitStack() as cleanup:
        if boundaries:
            cleanup.enter_context(boundaries.standardised(lambda: has_started))
        for sticks in find_variational(model, Sticks):
            if not (settings.depth_search and sticks._is_searchable):
                sticks.release()  # A `DepthScheduler` may have left its own objective there.
        if settings.depth_search:
            # A resumed run goes on as it began, with stand-ins or without.
            may_copy = (
                not options["fixed_norms"]
                and replicas.all_gather(
                    saved is None or saved[0]["course"].get("has_stand_ins", False)
                )[0]
            )
            course = Course(
                model,
                likelihood,
                source,
                settings,
                steps=steps,
                replicas=replicas,
                may_copy=may_copy,
            )
            options["course"] = course
            cleanup.callback(course.close)
        run = Run(model, likelihood, settings, rows=rows, row_maps=source.row_maps, **options)
        cleanup.callback(run.close)
        units = boundaries.state_dict() if boundaries else {}
        checkpointer = Checkpointer(run, path, source, validation, interval, units)
        checkpointer.start(saved, adopt_seed=seed is None)
        del saved
        run.synchronise(checkpointer.data)
        # An enclosing autocast block would keep its copies of the old weights.
        cleanup.callback(torch.clear_autocast_cache)
        threads = LayerSizes(model).threads_for(source.example[0], source.typical_rows)
        with restoring_generators(run.modules, device), torch.enable_grad(), threads:
            has_started = True
            train(run, source, validation, checkpointer, progress)
            run.finish()
            if run.course:
                run.course.finish(validation)
    if boundaries:
        for losses in (run.history.loss, run.history.validation_loss):
            losses[:] = [loss + boundaries.loss_shift for loss in losses]
    note_likelihood(model, likelihood)
    warn_of_dead_layers(model)
    return run.history


def predict(
    model: nn.Module,
    likelihood: Likelihood,
    x: Inputs,
    *,
    num_samples: int = 100,
    seed: int = 0,
    draw_winners: bool = False,
) -> Predictive:
    """The predictive distribution for each row of `x`, mixed over sampled structures.

    It is a `GaussianMixture`, a `CategoricalMixture` or a `BernoulliMixture`, each with `log_prob`,
    `entropy` and `mutual_information`; for a likelihood of your own, a `Mixture`.

    Args:
        model, likelihood: As they were given to `fit`.
        x: A tensor or an array, or a tuple or a mapping of those, as in `fit`.
        num_samples: The structures. For an `Ensemble` it is rounded up to a multiple of the
            members. A DUN's depths are summed over exactly, whatever it is.
        seed: Fixes them.
        draw_winners: As in `fastsb.sample`.

    Examples:
        >>> net, likelihood = fastsb.models.MLP(8), fastsb.training.GaussianLikelihood()
        >>> lower, upper = fastsb.training.predict(net, likelihood, torch.randn(10, 8)).interval()
        >>> lower.shape
        torch.Size([10])
    """
    _check_pair(model, likelihood)
    x, seed = as_inputs("x", x, model, may_share=True), _checks.seed(seed)
    with drawing_winners(draw_winners, seed):
        return predictive(model, likelihood, x, num_samples, seed)
