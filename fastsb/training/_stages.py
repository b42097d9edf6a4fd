"""The two-stage training of deep SB-LWTA networks."""

import hashlib
import os
from pathlib import Path

from torch import nn

from fastsb import _checks
from fastsb._types import Option
from fastsb.nn import Inputs, set_gates
from fastsb.training._fit import fit
from fastsb.training._likelihood import Likelihood
from fastsb.training._run import History

_LONGEST_NAME = 255  # File systems limit a name to this many bytes.


def _ungated(checkpoint: Path) -> Path:
    """Return the path of the first stage's checkpoint.

    A name that is too long for the suffix is replaced by its hash.
    """
    name = os.fsencode(checkpoint.name)
    if len(name) + len(".ungated") <= _LONGEST_NAME:
        return Path(f"{checkpoint}.ungated")
    return checkpoint.with_name(f"{hashlib.sha256(name).hexdigest()}.ungated")


def fit_in_two_stages(
    model: nn.Module,
    likelihood: Likelihood,
    x: Inputs,
    y: Inputs = None,
    *,
    epochs: tuple[int, int],
    temperature: tuple[float, float] = (1.0, 0.5),
    checkpoint: str | os.PathLike[str] | None = None,
    **options: Option,
) -> tuple[History, History]:
    """Trains with the gates off, then fine-tunes with them on, as Panousis et al. train VGG.

    Args:
        model, likelihood, x, y: As in `fit`.
        epochs: A number for each stage.
        temperature: The first stage anneals it, and the second keeps the last value.
        checkpoint: Resumes in either stage. The first's file has ".ungated" added to this name.
        **options: For both calls of `fit`.

    Examples:
        >>> net, likelihood = fastsb.models.LeNet300(8, 3), fastsb.training.CategoricalLikelihood()
        >>> x, y = torch.randn(200, 8), torch.randint(3, (200,))
        >>> history = fastsb.training.fit_in_two_stages(net, likelihood, x, y, epochs=(2, 1))
    """
    if not isinstance(epochs, tuple | list) or len(epochs) != 2:
        raise TypeError(f"epochs must be a pair, one number for each stage; got {epochs!r}")
    _checks.module("model", model)
    first, second = (_checks.integer("epochs", count) for count in epochs)
    start, end = _checks.positive_pair("temperature", temperature)
    path = None if checkpoint is None else _ungated(Path(checkpoint))
    modes = {module: module.training for module in model.modules()}

    def stage(*, gates: bool, **stage_options: Option) -> History:
        set_gates(model, gates)
        for module, training in modes.items():  # The first stage has left everything in eval().
            module.training = training
        return fit(model, likelihood, x, y, **stage_options, **options)

    ungated = stage(gates=False, epochs=first, temperature=(start, end), checkpoint=path)
    return ungated, stage(gates=True, epochs=second, temperature=(end, end), checkpoint=checkpoint)
