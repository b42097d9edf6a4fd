"""How a module tells `kl_loss` and `fit` the way to train it. They know no particular model."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Self, TypeVar, overload

import torch
from torch import Tensor, nn

from fastsb import _checks
from fastsb._types import Options
from fastsb.kernels.network import Network
from fastsb.nn._user_models import unsharded

Kind = TypeVar("Kind")


class VariationalModule(nn.Module):
    """A module with a term in `kl_loss`. `_fit_defaults` replace the defaults of `fit`."""

    _fit_defaults: Mapping[str, float] = {}

    def kl(self, weight: float) -> Tensor:
        raise NotImplementedError

    def _kl_batch_key(self) -> Hashable | None:
        """Return a key for batching the KL terms.

        Modules with equal keys get the sum of their terms from one call of `_batched_kl`.
        """
        return None

    @classmethod
    def _batched_kl(cls, modules: Sequence[Self], weight: float) -> Tensor:
        raise NotImplementedError

    def lr_multipliers(self) -> dict[Tensor, float]:
        """Return the parameters that `fit` does not decay, each with its multiple of the learning
        rate.
        """
        return {}


class AnnealedModule(VariationalModule):
    """A module with a `temperature` that `fit` lowers.

    If it `_competes`, its forward pass also has a KL term, `winner_kl`, whose gradient it adds with
    the weight `winner_kl_weight`.
    """

    temperature: float
    winner_kl_weight: float
    _competes = False

    @property
    def winner_kl(self) -> Tensor:
        raise NotImplementedError

    def _scale_kl(self, scale: float | None) -> None:
        """Set a scheduler's factor on `kl`. None removes it."""

    def _identity(self) -> Options:
        """Return the settings, besides plain attributes, that a resumed run must share."""
        return {}


class ScheduledModule(VariationalModule):
    """A module whose structure changes until a share of the run, `settles_at`, is done.

    Its buffers hold that structure, so all processes must share them.
    """

    settles_at = 0.6

    def set_progress(self, progress: float) -> None:
        """Update the structure. `progress` is the share of the steps that are done."""
        raise NotImplementedError


class Enumerable(nn.Module):
    """A model with so few structures that `fit` and `predict` sum over them, and draw none."""

    def components(self, x: Tensor) -> Tensor:
        """Return the outputs of each structure: (C, B, outputs)."""
        raise NotImplementedError

    def log_weights(self) -> Tensor:
        """Return the logarithms (C,) of the structures' probabilities."""
        raise NotImplementedError


class HasSlowWeights(nn.Module):
    """A model some of whose weights take shorter steps than the others, and decay as fast."""

    def _slow_weights(self) -> dict[Tensor, float]:
        """Return those weights, each with its multiple of the learning rate."""
        raise NotImplementedError


class Fusable(nn.Module):
    """A model that describes itself to the kernels, as they add noise that its `forward` lacks."""

    def _as_network(self) -> Network:
        raise NotImplementedError


@overload
def find_variational(model: nn.Module) -> list[VariationalModule]: ...
@overload
def find_variational(model: nn.Module, kind: type[Kind]) -> list[Kind]: ...
def find_variational(model: nn.Module, kind: type = VariationalModule) -> Sequence[object]:
    """Return the model's modules of this kind, itself included."""
    return [module for module in model.modules() if isinstance(module, kind)]


def adopt_stored_layouts(model: nn.Module, state: Mapping[str, Tensor], prefix: str = "") -> None:
    """Let the modules whose shapes follow from a stored state take those, before it loads."""
    for path, module in model.named_modules():
        if adopt := getattr(type(module), "_adopt_layout", None):
            adopt(module, state, prefix + f"{path}." * bool(path))


def total_kl(modules: list[VariationalModule], weight: float) -> Tensor:
    if len(modules) == 1 or torch.compiler.is_compiling():
        terms = [module.kl(weight) for module in modules]
    else:
        batches = defaultdict(list)
        for position, module in enumerate(modules):
            batches[module._kl_batch_key() or position].append(module)
        terms = [
            first._batched_kl([first, *others], weight) if others else first.kl(weight)
            for first, *others in batches.values()
        ]
    return sum(terms[1:], terms[0]) if terms else torch.zeros(())


def kl_loss(model: nn.Module, dataset_size: int) -> Tensor:
    """The scalar to add to a loss that is a mean over rows: the KL over `dataset_size`.

    It depends on the parameters alone. An SB-LWTA layer draws its sticks afresh for its gates' KL,
    and adds its winners' KL by itself. Under FSDP2 every process must make the call.

    Args:
        model: Any module. The KL is summed over its fastsb layers, and is zero if there is none.
        dataset_size: The number of training rows, not the size of a batch.

    Examples:
        >>> net, x, y = fastsb.models.MLP(8, 3), torch.randn(32, 8), torch.randint(3, (32,))
        >>> loss = torch.nn.functional.cross_entropy(net(x), y) + fastsb.kl_loss(net, 10_000)
    """
    _checks.module("model", model)
    rows = _checks.integer("dataset_size", dataset_size, 1, 2**63 - 1)
    return total_kl([unsharded(module) for module in find_variational(model)], 1 / rows)
