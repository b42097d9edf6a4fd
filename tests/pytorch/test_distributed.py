import pytest
import torch

from fastsb.training import GaussianLikelihood, fit
from tests.helpers import python
from tests.pytorch.nets import KINDS, make

pytestmark = pytest.mark.full

TORCHRUN = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1")


def torchrun(*arguments):
    return python(*TORCHRUN, "--nproc-per-node=2", *arguments, GLOO_SOCKET_IFNAME="lo")


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torchrun("tests/pytorch/two_ranks.py", folder)
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("kind", KINDS)
def test_ddp_with_ranks_at_different_depths(ranks, kind):
    first, second = (found[f"ddp {kind}"] for found in ranks)
    assert all(map(torch.equal, first["end"], second["end"]))
    moved = [a != b for a, b in zip(first["start"], first["end"], strict=True)]
    layers = moved[2:10:2] if kind == "blocks" else moved[2]
    assert [bool(layer.any()) for layer in layers] == [True, True, True, False]


@pytest.mark.parametrize("kind", KINDS)
def test_fit_keeps_the_ranks_equal_and_leaves_unreached_layers_alone(ranks, kind):
    first, second = (found[f"fit {kind}"] for found in ranks)
    torch.testing.assert_close(first["end"], second["end"], rtol=0, atol=0)
    assert first["loss"] == second["loss"]
    assert first["loss"][-1] < first["loss"][0] - 0.5
    last = [
        state["1.blocks.3.0.weight"] if kind == "blocks" else state["1.weight"][3]
        for state in (first["start"], first["end"])
    ]
    assert torch.equal(*last)


def test_a_resumed_fit_equals_an_unbroken_one(ranks):
    for found in ranks:
        assert found["resumed"]["loss"] == found["fit conv"]["loss"]
        torch.testing.assert_close(
            found["resumed"]["end"], found["fit conv"]["end"], rtol=0, atol=0
        )


def test_ranks_search_for_one_depth_and_resume(ranks):
    for found in ranks:
        torch.testing.assert_close(
            found["resumed search"]["end"], ranks[0]["searched"]["end"], rtol=0, atol=0
        )
        assert found["searched"]["end"]["1.sticks.log_b"].max() > 5  # the closed stick


def test_ranks_train_one_ensemble(ranks):
    torch.testing.assert_close(ranks[0]["ensemble"], ranks[1]["ensemble"], rtol=0, atol=0)
    predicted, _, y = ranks[0]["ensemble"]
    assert (predicted - y).std() < 0.4 * y.std()


def test_a_scheduler_pools_the_held_out_rows_under_ddp_and_fsdp(ranks):
    assert [found["scheduled"] for found in ranks] == [[2, 2], [2, 2]]


@pytest.mark.parametrize(
    "name", ["dataset", "loader", "sharded loader", "stream", "sharded stream"]
)
def test_ranks_share_out_a_loader(ranks, name):
    first, second = (found["loaders"][name] for found in ranks)
    torch.testing.assert_close(first[:3], second[:3], rtol=0, atol=0)
    assert first[2] == 60
    assert torch.equal(torch.cat([first[3], second[3]]).sort().values, torch.arange(60.0) / 60)


def test_ranks_close_the_same_gates_of_a_converted_model(ranks):
    torch.testing.assert_close(ranks[0]["converted"], ranks[1]["converted"], rtol=0, atol=0)
    assert ranks[0]["converted"][1][-1].sum() == 12


def test_ranks_may_train_alone(ranks):
    assert ranks[0]["alone"]["loss"] != ranks[1]["alone"]["loss"]


def test_ranks_that_disagree_are_told(ranks):
    for found in ranks:
        assert "the same epochs, got 1 on rank 0 and 2 on rank 1" in found["mismatch"]


def test_the_kl_of_sharded_parameters(ranks):
    for found in ranks:
        whole, sharded = found["fsdp"]
        assert len(whole[1]) >= 5
        torch.testing.assert_close(sharded, whole)


def test_sampling_a_wrapped_model(ranks):
    assert ranks[0]["draws"] == (3, 8, 2)


def test_distributed_without_a_process_group():
    net, x = make("dense")
    with pytest.raises(RuntimeError, match="start the script with torchrun"):
        fit(net, GaussianLikelihood(), x, x[:, :2], distributed=True)


def test_shards_hold_out_rows_resume_within_an_epoch_and_are_all_checked(ranks):
    scored, searched, states, steps, errors = zip(*(r["shards"] for r in ranks), strict=True)
    assert len({*scored[0]}) == 10
    assert not {*scored[0], *scored[1]} & {*searched[0], *searched[1]}
    torch.testing.assert_close(*states[0], rtol=0, atol=0)
    assert steps == (47, 47)
    assert all("another run: its data" in error for error in errors)
