"""Several networks of one architecture, with weights of their own and one posterior over depth."""

from collections.abc import Callable
from typing import cast

import torch
from torch import nn

from fastsb import _checks
from fastsb._graph import is_unmodified
from fastsb.nn._adaptive import AdaptiveStack
from fastsb.nn._generators import current_generator, uses_expectations
from fastsb.nn._inputs import Inputs, copy_inputs, map_rows
from fastsb.nn._outputs import row_outputs
from fastsb.nn._sampler import takes_num_samples
from fastsb.nn._variational import find_variational


def share_sticks(network: nn.Module, source: nn.Module) -> None:
    """Give each adaptive stack of `network` the sticks of its counterpart in `source`."""
    stacks = (find_variational(module, AdaptiveStack) for module in (network, source))
    for stack, original in zip(*stacks, strict=True):
        stack.sticks = original.sticks


def _check_alike(member: nn.Module, first: nn.Module) -> None:
    shapes, expected = ({n: p.shape for n, p in m.named_parameters()} for m in (member, first))
    if shapes != expected:
        name = next(name for name in shapes | expected if shapes.get(name) != expected.get(name))
        raise ValueError(
            f"make must build the same architecture each time, got {name} of shape "
            f"{tuple(expected.get(name, ()))} and then {tuple(shapes.get(name, ()))}"
        )
    if member is first or (shapes and {*member.parameters()} == {*first.parameters()}):
        raise ValueError(
            "make must build a new module each time, got the same weights again; pass "
            "lambda: MyModel(...)"
        )


class Ensemble(nn.Module):
    """A deep ensemble of any module, whose members share one posterior over depth.

    The members disagree where the data leave the answer open, so the ensemble knows unfamiliar
    inputs, and is usually more accurate than one network. `fit` gives each member batches of its
    own, and `sample` and `predict` draw from the members in turn.

    It takes the arguments of a member's `forward`, and returns what that does:

    - With `num_samples=S`, every tensor gains a first axis of S samples, which come from the
      members in turn. In a loop of your own, pass the number of members and average the samples'
      losses, so that each member learns by itself.
    - A plain call in training runs one member, chosen at random.
    - A plain call in eval() returns the mean of the members' outputs. For class probabilities use
      `predict`, which averages those and not the logits.

    Args:
        make: It builds one new member each time that it is called.
        members: The number of members.

    Examples:
        >>> net = fastsb.nn.Ensemble(lambda: fastsb.models.MLP(8, 3), 5)
        >>> net(torch.randn(10, 8), num_samples=5).shape
        torch.Size([5, 10, 3])
    """

    _stored_attributes = ""

    def __init__(self, make: Callable[[], nn.Module], members: int = 5) -> None:
        super().__init__()
        if isinstance(make, nn.Module) or not callable(make):
            raise TypeError(
                f"make must be a function that builds a member, got a {type(make).__name__}; pass "
                "lambda: MyModel(...)"
            )
        self.members = nn.ModuleList()
        for _ in range(_checks.integer("members", members)):
            _checks.module("the result of make", member := make())
            if self.members:
                _check_alike(member, self.members[0])
                share_sticks(member, self.members[0])
            self.members.append(member)

    def reset_parameters(self) -> None:
        # A module's own method comes after its children's, as it may initialise them otherwise.
        self.members.apply(lambda module: getattr(module, "reset_parameters", lambda: None)())

    def samples_per_member(self, num_samples: int) -> list[tuple[nn.Module, int]]:
        """Share out the samples as evenly as they go, and leave out the members that get none."""
        members = len(self.members)
        counts = (len(range(first, num_samples, members)) for first in range(members))
        return [pair for pair in zip(self.members, counts, strict=True) if pair[1]]

    def forward(self, *inputs: Inputs, num_samples: int | None = None, **named: Inputs) -> Inputs:
        if num_samples is not None:
            parts = []
            for member, count in self.samples_per_member(
                _checks.integer("num_samples", num_samples)
            ):
                if takes_num_samples(member):
                    parts.append(row_outputs(_call(member, inputs, named, num_samples=count)))
                    continue
                outputs = (row_outputs(_call(member, inputs, named)) for _ in range(count))
                parts += [map_rows(lambda tensor: tensor[None], output) for output in outputs]
            return map_rows(lambda *tensors: torch.cat(tensors), *parts)
        if uses_expectations(self, None):
            parts = [row_outputs(_call(member, inputs, named)) for member in self.members]
            return map_rows(lambda *tensors: torch.stack(tensors).mean(0), *parts)
        generator = current_generator()
        device = "cpu" if generator is None else generator.device
        chosen = torch.randint(len(self.members), (), generator=generator, device=device)
        return self.members[int(chosen)](*inputs, **named)


def members_of(model: nn.Module) -> list[nn.Module]:
    """Return the networks that can be run apart.

    Any model but a plain `Ensemble` counts as a single network.
    """
    return [*cast(Ensemble, model).members] if is_unmodified(model, Ensemble) else [model]


def _call(
    member: nn.Module, inputs: tuple[Inputs, ...], named: dict[str, Inputs], **more: int
) -> Inputs:
    """Call one member on a copy of the inputs, as its `forward` may change them in place."""
    inputs, named = copy_inputs((inputs, named))
    return member(*inputs, **named, **more)
