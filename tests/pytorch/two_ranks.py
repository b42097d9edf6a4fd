"""Run by test_distributed.py under torchrun. Each rank saves what it found in the given folder."""

import sys
from contextlib import suppress
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import fastsb
from fastsb.training import GaussianLikelihood, fit
from tests.pytorch.nets import KINDS, loss_of, make, set_depth
from tests.training import loaders
from tests.training.watching import before_each_step, interrupting_epoch


def with_ddp(kind, rank):
    """The ranks run at depths 1 and 3 of 4, whatever they draw."""
    torch.manual_seed(rank)
    net, x = make(kind, depth=4)
    wrapped = DistributedDataParallel(net)
    weights = [p for name, p in net.named_parameters() if "sticks" not in name]
    optimizer, start = torch.optim.SGD(weights, lr=0.01), [p.detach().clone() for p in weights]
    set_depth(net[1], 1 + 2 * rank)
    for _ in range(3):
        wrapped.zero_grad()
        loss_of(wrapped, x).backward()
        optimizer.step()
    return {"start": start, "end": [p.detach() for p in weights]}


def with_fit(kind, folder, stop_at=None, untrained=False, **options):
    torch.manual_seed(0)
    net, x = make(kind, depth=4)
    x = torch.randn(65, *x.shape[1:])
    y = x.flatten(1)[:, :2]
    if not untrained:
        set_depth(net[1], 2)
    torch.manual_seed(int(dist.is_initialized() and dist.get_rank()))
    net[0].reset_parameters()  # fit starts every rank from the weights of the first
    start = {name: t.clone() for name, t in net.state_dict().items()}
    options = {"epochs": 12, "batch_size": 8, "validation": (x[:9], y[:9]), **options}
    try:
        with interrupting_epoch(stop_at):
            history = fit(
                net, GaussianLikelihood(), x, y, checkpoint=folder, checkpoint_seconds=0, **options
            )
    except KeyboardInterrupt:
        return None
    return {"start": start, "end": net.state_dict(), "loss": history.loss}


def with_ensemble(rank):
    """Return the predictions, the noise and the targets of an ensemble on data in large units."""
    x = torch.randn(120, 3, generator=torch.Generator().manual_seed(0))
    torch.manual_seed(rank)
    net = fastsb.nn.Ensemble(lambda: fastsb.models.MLP(3, width=8, max_depth=2), 2)
    x, y, likelihood = 100 * x + 500, 1e4 * x[:, 0].abs(), GaussianLikelihood()
    fit(net, likelihood, x, y, epochs=40, batch_size=30, lr=0.03)
    return net(x)[:, 0].detach(), likelihood.log_scale.detach(), y


def with_loaders(rank):
    """For each kind of data: the weights, the validation loss, N, and the last epoch's targets."""
    y, found, steps = torch.arange(60.0) / 60, {}, []
    rows = TensorDataset(y[:, None].repeat(1, 3), y[:, None].repeat(1, 2))
    batches = [*DataLoader(rows, 6)]
    for name, data in {
        "dataset": rows,
        "loader": DataLoader(rows, 6, shuffle=True),
        "sharded loader": DataLoader(rows, 6, sampler=DistributedSampler(rows)),
        "stream": batches,
        "sharded stream": batches[rank::2],
    }.items():
        torch.manual_seed(rank)
        net, _ = make("dense")
        with before_each_step(lambda *step: steps.append(step)):
            held_out = DataLoader(rows, 30, sampler=DistributedSampler(rows))
            options = {"epochs": 10, "batch_size": 6, "validation": held_out}
            history = fit(net, GaussianLikelihood(), data, **options)
        last = torch.cat([targets[:, 0] for _, _, targets in steps[-5:]])
        found[name] = net.state_dict(), history.validation_loss, steps[-1][0].rows, last
    return found


def with_interrupted_shards(folder):
    """Return the scored and the searched rows, the final weights of an unbroken run and of one that
    was stopped within its second epoch, and the error once the last rank's shard has changed."""

    def run(labels=loaders.Y, stop_at=None, **options):
        rows = loaders.Rows(labels, loaders.torch_noise)
        loader = DataLoader(rows, 5, sampler=DistributedSampler(rows))
        return loaders.train(loader, loaders.Noting(stop_at), **options)[0]

    whole, saving = run(), {"checkpoint": folder / "shards", "checkpoint_seconds": 0}
    with suppress(KeyboardInterrupt):
        run(stop_at=14, **saving)
    resumed, corrected = run(checkpoint=folder / "shards"), loaders.Y.clone()
    corrected[next(iter(DistributedSampler(corrected, 2, rank=1)))] ^= 1
    try:
        run(corrected, **saving)
    except ValueError as error:
        states = whole.state_dict(), resumed.state_dict()
        return whole._scored, whole.rows_of(slice(24)), states, len(resumed._steps), str(error)


def with_fsdp():
    """The KL and its gradients, from whole and from sharded parameters."""
    found = []
    for sharded in (False, True):
        torch.manual_seed(0)
        net = torch.nn.Sequential(fastsb.nn.AdaptiveDepthMLP(4, 5), fastsb.nn.LWTALinear(4, 6))
        if sharded:
            shard(net)
        (loss := fastsb.kl_loss(net, 10)).backward()
        grads = [p.grad for p in net.parameters() if p.grad is not None]
        grads = [grad.full_tensor() if sharded else grad for grad in grads]
        found.append((loss.detach(), grads, fastsb.summary(net).stacks[0].depth))
    return found


def with_scheduler(rank, wrap):
    """The first rank's held-out rows tell nothing, and the second's want two layers."""
    net, x = make("dense", depth=4)
    wrapped, optimizer = wrap(net), torch.optim.SGD(net.parameters(), lr=1e-3)

    def validation_loss():
        return torch.full((50,), float(rank * (fastsb.summary(net).depth < 2)))

    scheduler = fastsb.DepthScheduler(wrapped, validation_loss, total_steps=20, dataset_size=99)
    for _ in range(10):
        wrapped.zero_grad()
        loss_of(wrapped, x).backward()
        optimizer.step()
        scheduler.step()
    return fastsb.summary(net).depth


def with_converted():
    """The state after `fit`, and the gates of each step."""
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(4, 24), torch.nn.Tanh(), torch.nn.Linear(24, 1))
    x, seen = torch.randn(64, 4), []
    gated = fastsb.convert(net, x, max_flops=0.5)
    gated.register_forward_pre_hook(lambda module, _: seen.append(module.gates.kept()))
    fit(gated, GaussianLikelihood(), x, x[:, :1], epochs=2, batch_size=4, seed=0)
    return gated.state_dict(), torch.stack(seen)


def shard(net):
    return fully_shard(net, mesh=init_device_mesh("cpu", (2,)))


def main(folder):
    found = {f"fit {kind}": with_fit(kind, folder / kind) for kind in KINDS}  # starts the group
    rank = dist.get_rank()
    found |= {f"ddp {kind}": with_ddp(kind, rank) for kind in KINDS}
    with_fit("conv", folder / "resumed", stop_at=5)
    found["resumed"] = with_fit("conv", folder / "resumed")
    searching = {"untrained": True, "epochs": 20, "seed": 0}
    found["searched"] = with_fit("dense", None, **searching)
    with_fit("dense", folder / "searching", stop_at=5, **searching)
    found["resumed search"] = with_fit("dense", folder / "searching", **searching)
    found["scheduled"] = [with_scheduler(rank, w) for w in (DistributedDataParallel, shard)]
    found["alone"] = with_fit("dense", None, distributed=False)
    try:
        with_fit("dense", None, epochs=1 + rank)
    except ValueError as error:
        found["mismatch"] = str(error)
    net, x = make("dense")
    found["draws"] = fastsb.sample(DistributedDataParallel(net), x, 3).shape
    found["loaders"] = with_loaders(rank)
    found["ensemble"] = with_ensemble(rank)
    found["shards"] = with_interrupted_shards(folder)
    found["converted"] = with_converted()
    found["fsdp"] = with_fsdp()
    torch.save(found, folder / f"{rank}.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
