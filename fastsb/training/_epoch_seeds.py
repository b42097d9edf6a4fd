"""The seeds that `numpy.random.SeedSequence` gives, for many consecutive epochs at once.

NumPy hashes one sequence at a time, which takes almost half as long as a small network's step. The
algorithm is O'Neill's `seed_seq_fe`, which NumPy promises not to change.
"""

import itertools
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

Words = NDArray[np.uint32]
_POOL_WORDS, _WORD = 4, 1 << 32


def _hasher(constant: int, multiplier: int) -> Callable[[Words], Words]:
    """Return a hash function whose constant moves on with each call."""

    def hashed(values: Words) -> Words:
        nonlocal constant
        values, constant = values ^ np.uint32(constant), constant * multiplier % _WORD
        values = values * np.uint32(constant)
        return values ^ values >> np.uint32(16)

    return hashed


def _mixed(first: Words, second: Words) -> Words:
    values = np.uint32(0xCA01F9DD) * first - np.uint32(0x4973F715) * second
    return values ^ values >> 16


def seed_pairs(prefix: Sequence[int], numbers: range) -> list[list[int]]:
    """Return `SeedSequence((*prefix, n)).generate_state(2, uint64)` for each number n below 2³²."""
    shifts = ((value, s) for value in prefix for s in range(0, max(value.bit_length(), 1), 32))
    words = [np.full(len(numbers), (value >> shift) % _WORD, np.uint32) for value, shift in shifts]
    words.append(np.arange(numbers.start, numbers.stop, dtype=np.uint32))
    words += [np.zeros_like(words[0])] * (_POOL_WORDS - len(words))
    hashed = _hasher(0x43B0D7E5, 0x931E8875)
    pool = [*map(hashed, words[:_POOL_WORDS])]
    for source, target in itertools.permutations(range(_POOL_WORDS), 2):
        pool[target] = _mixed(pool[target], hashed(pool[source]))
    for word, target in itertools.product(words[_POOL_WORDS:], range(_POOL_WORDS)):
        pool[target] = _mixed(pool[target], hashed(word))
    halves = np.stack([*map(_hasher(0x8B51F9DD, 0x58F38DED), pool)], 1).astype(np.uint64)
    return (halves[:, 0::2] | halves[:, 1::2] << 32).tolist()
