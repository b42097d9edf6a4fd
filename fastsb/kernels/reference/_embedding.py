"""The estimators' input layer: whitened and jittered numbers, and values read between knots."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fastsb._compat import in_export
from fastsb.kernels.arguments import Embedding
from fastsb.kernels.network import Embed
from fastsb.kernels.reference._philox import uniforms


def _look_up(spec: Embedding, table: Tensor, x: Tensor, seed: Tensor | None) -> Tensor:
    """Return the embeddings (G, B, C * channels).

    Their dropout uses sample 0 of the Philox stream.
    """
    position = x.index_select(1, spec.columns)[:, :, None] * spec.stretch
    low = torch.minimum(position.long(), spec.last)
    beyond, low = position - low, low + spec.first
    shares = torch.stack([1 - beyond, beyond], 3) * spec.strength[..., None]
    if seed is not None:
        kept = uniforms(seed, 1, shares)[0] >= spec.dropout[..., None]
        shares = shares * kept / spec.divisor[..., None]
    knots = torch.stack([low, low + 1], 3).flatten(2)
    # An export turns indexing into GatherND, which onnxruntime runs far more slowly than Gather.
    rows = F.embedding(knots, table) if in_export() else table[knots]
    embedded = (rows * shares.flatten(2)[..., None]).sum(2)
    return embedded.unflatten(2, (-1, spec.channels)).permute(2, 0, 1, 3).flatten(2)


def embed(op: Embed, x: Tensor, members: int, seed: Tensor | None) -> Tensor:
    """Return every member's outputs (G, B, M). With a `seed`, the embedding adds its noise."""
    spec, weight = op.embedding, op.weight
    dense = x[:, : spec.dense]
    dense = dense if spec.whitener is None else dense @ spec.whitener
    if seed is not None and spec.jitter:
        normal = math.sqrt(2) * torch.erfinv(2 * uniforms(seed, 2, dense)[1] - 1)
        dense = dense + spec.jitter * normal
    features = dense.expand(members, -1, -1)
    if len(spec.columns):
        features = torch.cat([features, _look_up(spec, op.table, x, seed)], 2)
    if op.log_gain is not None and op.log_gain.numel():
        gains = op.log_gain.view(members, -1, 1).exp()
        repeated = gains[:, spec.dense :].expand(-1, -1, spec.channels).flatten(1)
        weight = weight * torch.cat([gains[:, : spec.dense], repeated[..., None]], 1)
    return features @ weight + op.bias.view(members, 1, -1)
