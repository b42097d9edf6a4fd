"""`nn.MultiheadAttention` in a form that can lose heads."""

import math
from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastsb import _compat


def _additive(mask: Tensor, like: Tensor) -> Tensor:
    if mask.is_floating_point():
        return mask.to(like.dtype)
    return like.new_zeros(mask.shape).masked_fill(mask, -math.inf)


class PrunedAttention(nn.MultiheadAttention):
    """An `nn.MultiheadAttention` whose heads need not add up to its input's width.

    `compress` puts it in place of one that has lost heads. It has the same parameters, and takes
    the same call.
    """

    __module__ = "fastsb.compression"

    def _projected(self, query: Tensor, key: Tensor, value: Tensor) -> Iterable[Tensor]:
        packed, bias = self.in_proj_weight, self.in_proj_bias
        if packed is not None and query is key and key is value:
            return F.linear(query, packed, bias).chunk(3, -1)
        separate = self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        weights = separate if packed is None else packed.chunk(3)
        biases = [None] * 3 if bias is None else bias.chunk(3)
        return map(F.linear, (query, key, value), weights, biases)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        if query.is_nested:  # In eval(), nn.TransformerEncoder packs its padded rows so.
            rows = zip(query.unbind(), key.unbind(), value.unbind(), strict=True)
            outputs = [self.forward(*row, need_weights=False)[0] for row in rows]
            return torch.nested.as_nested_tensor(outputs), None
        is_time_first = query.dim() == 3 and not self.batch_first
        parts = (
            p.transpose(0, 1) if is_time_first else p for p in self._projected(query, key, value)
        )
        q, k, v = (part.unflatten(-1, (-1, self.head_dim)).transpose(-3, -2) for part in parts)
        mask = None if attn_mask is None else _additive(attn_mask, q)
        if mask is not None and mask.dim() == 3:
            mask = mask.view(*q.shape[:-2], *mask.shape[1:])
        if key_padding_mask is not None:
            padding = _additive(key_padding_mask, q)[..., None, None, :]
            mask = padding if mask is None else mask + padding
        dropout, weights = self.dropout * self.training, None
        if need_weights:
            logits = q @ k.mT / math.sqrt(self.head_dim)
            weights = F.dropout((logits if mask is None else logits + mask).softmax(-1), dropout)
            mixed, weights = weights @ v, weights.mean(-3) if average_attn_weights else weights
        else:
            mixed = F.scaled_dot_product_attention(
                q, k, v, mask, dropout, is_causal and mask is None
            )
        output = self.out_proj(mixed.transpose(-3, -2).flatten(-2))
        return output.transpose(0, 1) if is_time_first else output, weights


def open_attention(module: nn.Module) -> None:
    """Turn a stock attention into one that calls `out_proj`, and that fused layers leave alone."""
    if type(module) is nn.MultiheadAttention and module.bias_k is None and not module.add_zero_attn:
        _compat.set_packed_attention(module, False)
        module.__class__ = PrunedAttention


def close_attention(module: nn.Module) -> None:
    """Undo `open_attention`, unless heads have been removed."""
    if type(module) is PrunedAttention and module.num_heads * module.head_dim == module.embed_dim:
        _compat.set_packed_attention(module, module.in_proj_weight is not None)
        module.__class__ = nn.MultiheadAttention  # type: ignore[assignment]
