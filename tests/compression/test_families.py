"""Popular architectures go from `convert` to ONNX, and compute what the gated model did."""

from pathlib import Path

import pytest
import torch

import fastsb
from fastsb._structure import Removal, WithoutFastPaths, outputs_of
from fastsb.io import open_session
from fastsb.nn import count_rows
from fastsb.training import fit
from tests.compression.families import FAMILIES, SmallOutputs, converted, table_row

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")

GUIDE = Path(__file__).parents[2] / "docs" / "how-it-works" / "pruning.md"
QUICK = "U-Net", "GPT-2", "Qwen", "nn.TransformerEncoder"
each_family = pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name in QUICK else pytest.mark.full) for name in FAMILIES],
)


def shrunk(name):
    gated, x = converted(name), FAMILIES[name].inputs(12)
    fit(gated, SmallOutputs(), x, torch.zeros(12), epochs=2, batch_size=4, seed=0)
    return gated, fastsb.compress(gated, timing=False)


def assert_same(got, expected):
    assert len(got) == len(expected)
    for ours, theirs in zip(got, expected, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4 * float(theirs.abs().max()))


@each_family
def test_the_small_model_computes_what_the_gated_one_did(name, tmp_path):
    family, (gated, small) = FAMILIES[name], shrunk(name)
    assert table_row(name, gated.report) in GUIDE.read_text()
    assert 0.4 < small.report.flops_kept <= 0.5
    assert small.report.flops_kept == pytest.approx(gated.flops_kept, abs=1e-4)
    fastsb.save(small, tmp_path / "small")
    loaded = fastsb.load(tmp_path / "small", into=family.build())
    for x in (family.inputs(1), family.inputs(7, 4)):
        for model in (small, loaded):
            assert_same(outputs_of(model, x), outputs_of(gated, x))
    if family.generates:
        prompt = {key: t for key, t in family.inputs(1).items() if key != "decoder_input_ids"}
        options = {"max_new_tokens": 5, "min_new_tokens": 5, "do_sample": False}
        expected = gated.generate(**prompt, **options, use_cache=False)
        for model in (small, loaded):
            assert torch.equal(model.generate(**prompt, **options), expected)
    if hasattr(small, "config"):
        type(small.config).from_dict(small.config.to_dict())


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:in the ONNX graph, axis")
@pytest.mark.parametrize("name", FAMILIES)
def test_the_small_model_exports(name, tmp_path):
    family, (gated, small) = FAMILIES[name], shrunk(name)
    fastsb.export_onnx(small, path := tmp_path / "small.onnx", family.inputs(4))
    x, session = family.inputs(7, 4), open_session(path.read_bytes())
    feed = x if isinstance(x, dict) else {"input": x}
    got = session.run(None, {part.name: feed[part.name].numpy() for part in session.get_inputs()})
    assert len(got[0]) == count_rows(x)
    with WithoutFastPaths():
        assert_same([*map(torch.from_numpy, got)], outputs_of(gated, x))


def test_a_decoder_still_generates_when_only_the_encoder_loses_a_block():
    family = FAMILIES["T5"]
    small = Removal({}, {}, ["encoder.block.1"]).apply(family.build().eval())
    prompt, options = family.inputs(1)["input_ids"], {"max_new_tokens": 3, "do_sample": False}
    expected = small.generate(prompt, **options, use_cache=False)
    assert torch.equal(small.generate(prompt, **options), expected)
