"""`fit` leaves a note of its likelihood on the model, by which `compress` knows the task."""

from typing import Self

from torch import nn

from fastsb.nn import unwrapped
from fastsb.training._classification import BernoulliLikelihood, CategoricalLikelihood
from fastsb.training._likelihood import Likelihood
from fastsb.training._regression import GaussianLikelihood, HeteroscedasticLikelihood

_NOTE = "_fastsb_likelihood"
LIKELIHOODS: dict[str, type[Likelihood]] = {
    "categorical": CategoricalLikelihood,
    "bernoulli": BernoulliLikelihood,
    "gaussian": GaussianLikelihood,
    "heteroscedastic": HeteroscedasticLikelihood,
}


class _Note(str):
    """The likelihood's name. A pickle holds only that, so it still opens without fastsb."""

    likelihood: Likelihood

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str(self),)

    def __deepcopy__(self, memo: object) -> Self:
        return self


def note_likelihood(model: nn.Module, likelihood: Likelihood | str | None) -> None:
    """Record on the model which likelihood it was trained with.

    `likelihood` may also be the result of `likelihood_name`.
    """
    if isinstance(likelihood, Likelihood):
        names = (name for name, kind in LIKELIHOODS.items() if type(likelihood) is kind)
        note = _Note(next(names, type(likelihood).__name__))
        note.likelihood = likelihood
        vars(unwrapped(model))[_NOTE] = note
    elif likelihood is not None:
        vars(unwrapped(model))[_NOTE] = likelihood


def likelihood_name(model: nn.Module) -> str | None:
    return vars(unwrapped(model)).get(_NOTE)


def noted_likelihood(model: nn.Module) -> Likelihood | None:
    """Return the likelihood that `fit` trained the model with.

    Return None if there is none, or if a file knows only its name.
    """
    if isinstance(name := likelihood_name(model), _Note):
        return name.likelihood
    return LIKELIHOODS[name]() if name in LIKELIHOODS else None
