"""Philox 4x32-10 (Salmon et al. 2011) on int64 tensors.

The key is the seed and the counter is (index low, index high, sample, stream). Stream 0 holds the
uniforms of the masks, four to an index; the sticks use the others.
"""

import torch
from torch import Tensor

_WORD = 0xFFFFFFFF


def words(seed: Tensor, index: Tensor, sample: Tensor, stream: Tensor | int) -> Tensor:
    """Return the four 32-bit words of each counter, on a new last axis."""
    key0, key1 = seed & _WORD, (seed >> 32) & _WORD
    # Without this, torch.compile takes the products below for 32-bit index arithmetic.
    zero = seed ^ seed
    x0, x1, x2, x3 = (index & _WORD) + zero, index >> 32, sample + zero, stream
    for _ in range(10):
        # These products wrap around, which keeps all 64 bits.
        p0, p1 = x0 * 0xD2511F53, x2 * 0xCD9E8D57
        x0, x1 = ((p1 >> 32) ^ x1 ^ key0) & _WORD, p1 & _WORD
        x2, x3 = ((p0 >> 32) ^ x3 ^ key1) & _WORD, p0 & _WORD
        key0, key1 = key0 + 0x9E3779B9, key1 + 0xBB67AE85
    return torch.stack(torch.broadcast_tensors(x0, x1, x2, x3), dim=-1)


def uniforms(seed: Tensor, samples: int, like: Tensor) -> Tensor:
    """Return uniforms (samples, *like.shape) strictly inside (0, 1), which are the same in float32
    and float64.
    """
    index = torch.arange((like.numel() + 3) // 4, device=like.device)
    sample = torch.arange(samples, device=like.device)[:, None]
    bits = words(seed, index, sample, 0).flatten(1)[:, : like.numel()] >> 9
    return ((bits.to(like.dtype) + 0.5) * 2.0**-23).reshape(samples, *like.shape)
