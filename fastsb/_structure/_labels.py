"""Labels say which channel each element of a tensor belongs to.

They are a tensor of channel numbers with the same number of axes, and of length one along every
axis where they are constant. Channel 0 stands for all that cannot be removed.
"""

from collections.abc import Iterable

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

FIXED = 0


def compact(labels: Tensor) -> Tensor:
    """Shorten each axis along which the labels are constant."""
    for dim in range(labels.dim()):
        if labels.shape[dim] > 1 and not labels.stride(dim):
            labels = labels.narrow(dim, 0, 1)
    for dim in range(labels.dim()):
        if labels.shape[dim] > 1:
            first = labels.narrow(dim, 0, 1)
            if torch.equal(first, labels.narrow(dim, 1, 1)) and bool((labels == first).all()):
                labels = first
    return labels.contiguous()


def varying_dims(labels: Tensor) -> set[int]:
    return {dim for dim, size in enumerate(labels.shape) if size > 1}


def with_rank(labels: Tensor, rank: int) -> Tensor:
    """Add leading axes, as broadcasting does."""
    return labels.view((1,) * (rank - labels.dim()) + labels.shape)


def along(channels: Tensor, dim: int, rank: int) -> Tensor:
    """Return the labels of a tensor that has these channels on one axis."""
    return channels.reshape([-1 if d == dim % rank else 1 for d in range(rank)])


class ChannelGraph:
    """Has a vertex for each channel, and an edge where two can only be removed together."""

    def __init__(self) -> None:
        self._count = 1
        self._edges = [torch.zeros(2, 1, dtype=torch.int32, device="cpu")]

    def new_channels(self, count: int) -> Tensor:
        self._count += count
        return torch.arange(self._count - count, self._count, dtype=torch.int32, device="cpu")

    def join(self, first: Tensor, second: Tensor) -> None:
        """Join the channels that meet when the labels are broadcast together."""
        if first is second:
            return
        # Along an axis where only one of them varies, all its channels meet the same others.
        first, second = (with_rank(t, max(first.dim(), second.dim())) for t in (first, second))
        first_dims, others = varying_dims(first), varying_dims(second)
        self._add_edges(self.mix(first, first_dims - others), self.mix(second, others - first_dims))

    def mix(self, labels: Tensor, dims: Iterable[int]) -> Tensor:
        """Join the channels along these axes, and return labels that are constant there."""
        for dim in dims:
            if labels.shape[dim] > 1:
                self._add_edges(labels, labels := labels.narrow(dim, 0, 1))
        return labels

    def _add_edges(self, first: Tensor, second: Tensor) -> None:
        self._edges.append(torch.stack(torch.broadcast_tensors(first, second)).view(2, -1))

    def units(self) -> Tensor:
        """Return the number of each channel's connected component."""
        edges, shape = torch.cat(self._edges, 1).numpy(), (self._count, self._count)
        graph = sparse.coo_array((np.ones(edges.shape[1], np.float32), edges), shape)
        return torch.from_numpy(sparse.csgraph.connected_components(graph, directed=False)[1])
