import pytest
import torch

from fastsb.kernels.cpu import native
from fastsb.kernels.reference._philox import words


def signed(low, high):
    value = high << 32 | low
    return torch.tensor(value - (value >> 63 << 64))


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        (0, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        (0xFFFFFFFF, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    ],
)
def test_the_known_answers_of_random123(word, expected):
    assert (
        words(signed(word, word), signed(word, word), torch.tensor(word), word).tolist() == expected
    )


@pytest.mark.parametrize("first", [0, 5, 2**31 - 9, 2**34 - 23, 2**50 + 2])
def test_counters_have_64_bits(isa, first):
    seed, out = 2**62 + 12345, torch.empty(1100)
    native.uniforms(seed, 7, first, len(out), out.data_ptr())
    index = first // 4 + torch.arange(300)
    bits = words(torch.tensor(seed), index, torch.tensor(7), 0).flatten()[first % 4 :][: len(out)]
    assert torch.equal(out.double(), ((bits >> 9).double() + 0.5) / 2**23)
