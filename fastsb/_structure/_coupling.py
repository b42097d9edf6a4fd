"""Finds the units of a model: the sets of channels that can only be removed together."""

import collections
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fastsb._structure._labels import FIXED, compact, varying_dims
from fastsb._structure._propagation import FROM_INPUTS, Meeting, Propagation
from fastsb._structure._recording import Operation, Recording
from fastsb._structure._removal import Axis


class Units(NamedTuple):
    """Units that reach the same axes.

    Attributes:
        name: The path of the first layer that makes them, or of the module whose heads they are.
        axes: For each entry along an axis of a tensor, its unit, or -1.
        reads: The same for each input channel of the layers that read them, by path.
        shares: For each operation and each factor of its FLOPs, the share that these units account
            for.
    """

    name: str
    are_heads: bool
    size: int
    axes: dict[Axis, Tensor]
    reads: dict[str, Tensor]
    shares: dict[tuple[Operation, int], float]


class Coupling(NamedTuple):
    """`left` has the reason why the channels of other layers must stay, by their paths."""

    groups: list[Units]
    left: dict[str, str]
    has_attention: bool


def _met_dims(meeting: Meeting, units: Tensor) -> set[int]:
    return varying_dims(compact(units[meeting.labels])) & meeting.dims


def _join_parameters(flow: Propagation) -> None:
    """Join the axes of the model's tensors to the channels that meet them.

    A tensor that units meet loses entries with them, unless all the units share its entries.
    """
    units = flow.graph.units()
    for meeting in flow.meetings:
        if meeting.other.parameters and (dims := _met_dims(meeting, units)):
            joined: set[tuple[str, str]] = set()
            for (path, name, _), labels in meeting.other.parameters.items():
                channel_dims = varying_dims(labels)
                if (
                    channel_dims & dims
                    and channel_dims <= varying_dims(meeting.labels)
                    and (path, name) not in joined
                ):
                    flow.graph.join(meeting.labels, labels)
                    joined.add((path, name))


def _obstacles(flow: Propagation, units: Tensor) -> Iterator[tuple[Tensor, str]]:
    """Yield the channels that must stay, with the most telling reasons first."""
    for labels, reason in flow.mixed:
        if bool(((read_units := units[labels]) == read_units.flatten()[0]).all()):
            yield labels, reason
    yield from flow.fixed
    yield units.new_full((1,), FIXED), FROM_INPUTS
    for meeting in flow.meetings:
        if meeting.other.obstacle and _met_dims(meeting, units):
            yield meeting.labels, meeting.other.obstacle
    for labels in flow.spread:
        if len(varying_dims(compact(units[labels]))) > 1:
            yield labels, "they are spread over several axes, so that single ones cannot go"


def _by_reach(flow: Propagation, units: Tensor, is_free: Tensor) -> list[list[int]]:
    """Return the free units in groups, each in the order of their first channels."""
    reached = collections.defaultdict[int, list[Axis]](list)
    for axis, channels in flow.axes.items():
        channel_units = units[channels]
        for unit in dict.fromkeys(channel_units[is_free[channel_units]].tolist()):
            reached[unit].append(axis)
    alike = collections.defaultdict[tuple[Axis, ...], list[int]](list)
    for unit, axes in reached.items():
        alike[tuple(axes)].append(unit)
    return [*alike.values()]


def _in_order(groups: Sequence[Units], makers: Iterable[str]) -> list[Units]:
    """Sort the groups.

    Channels follow their layers, and those that meet on an axis stay together. Heads come last.

    The gates of a stored model are in this order.
    """
    channels, ordered = [g for g in groups if not g.are_heads], dict[int, Units]()
    for path in makers:
        for candidate in (g for g in channels if g.name == path):
            ordered.setdefault(id(candidate), candidate)
            for axis in candidate.axes:
                sharing = [
                    (int((g.axes[axis] >= 0).byte().argmax()), id(g), g)
                    for g in channels
                    if axis in g.axes
                ]
                for _, key, group in sorted(sharing):
                    ordered.setdefault(key, group)
    return [*ordered.values(), *(group for group in groups if group.are_heads)]


def couple(model: nn.Module, recordings: Sequence[Recording]) -> Coupling:
    """Find the groups that suit all the recordings of the model. The time is linear in them."""
    flow = Propagation(model)
    for recording in recordings:
        flow.follow(recording)
    _join_parameters(flow)
    units, obstacles = flow.graph.units().long(), list[str]()
    obstacle_of = torch.full_like(units, -1)
    for labels, reason in _obstacles(flow, units):
        labelled_units = units[labels].flatten()
        obstacle_of[labelled_units[obstacle_of[labelled_units] < 0]] = len(obstacles)
        obstacles.append(reason)
    makers = {p: units[flow.makers[p]] for p, _ in model.named_modules() if p in flow.makers}
    grouping = _by_reach(flow, units, obstacle_of < 0)
    group_of, number = torch.full_like(units, -1), torch.full_like(units, -1)
    for index, members in enumerate(grouping):
        group_of[members], number[members] = index, torch.arange(len(members), device="cpu")

    def parts(channels: Tensor) -> Iterator[tuple[int, Tensor]]:
        """Yield each group that has some of the channels, with their units in it or -1."""
        channel_units = units[channels].flatten()
        for index in group_of[channel_units].unique().tolist():
            if index >= 0:
                yield (
                    index,
                    torch.where(group_of[channel_units] == index, number[channel_units], -1),
                )

    names, heads = dict[int, str](), dict[int, str]()
    for path in makers:
        names = {index: path for index, _ in parts(flow.makers[path])} | names
    for op, labels in flow.attention.items():
        heads = {index: op.path for index, _ in parts(labels)} | heads
    groups = [
        Units((names | heads).get(i, ""), i in heads, len(m), {}, {}, {})
        for i, m in enumerate(grouping)
    ]
    for axis, channels in flow.axes.items():
        for index, labelled_units in parts(channels):
            groups[index].axes[axis] = labelled_units
    for path, channels in flow.readers.items():
        for index, labelled_units in parts(channels):
            groups[index].reads[path] = labelled_units
    for op, factors in flow.factors.items():
        for factor, channels in enumerate(factors):
            for index, labelled_units in parts(channels):
                groups[index].shares[op, factor] = float((labelled_units >= 0).double().mean())
    usable = {i for i in names if groups[i].reads}
    left = {
        path: obstacles[first]
        if (first := int(obstacle_of[made[0]])) >= 0
        else "no layer reads them"
        for path, made in makers.items()
        if not usable & {*group_of[made].tolist()}
    }
    return Coupling(
        _in_order([groups[i] for i in sorted(usable)], makers), left, bool(flow.attention)
    )
