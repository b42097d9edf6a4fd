"""Training in several processes: torchrun --standalone --nproc-per-node=2 examples/multi_process.py

Once with `fit`, and once with a loop of your own around DistributedDataParallel.
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import fastsb
from fastsb.datasets import periodic
from fastsb.models import MLP
from fastsb.training import GaussianLikelihood, fit


def with_fit(x: Tensor, y: Tensor) -> nn.Module:
    """Every process passes all the rows, and `fit` shares out each batch."""
    model = MLP(1, width=20)
    fit(model, GaussianLikelihood(), x, y, epochs=150, batch_size=64)
    return model


def with_ddp(x: Tensor, y: Tensor, steps: int = 1500) -> nn.Module:
    model = MLP(1, width=20)
    wrapped = DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    x, x_val, y, y_val = x[256:], x[:256], y[256:], y[:256]

    def validation_loss() -> Tensor:
        """On this process's share of the held-out rows. The scheduler pools them."""
        own = slice(dist.get_rank(), None, dist.get_world_size())
        return F.mse_loss(model(x_val[own]).squeeze(-1), y_val[own], reduction="none")

    depth = fastsb.DepthScheduler(model, validation_loss, total_steps=steps, dataset_size=len(x))
    for _ in range(steps):
        rows = torch.randint(len(x), (64,))
        draws = wrapped(x[rows], num_samples=5).squeeze(-1)
        nll = F.mse_loss(draws, y[rows].expand_as(draws)) / (2 * 0.1**2)
        optimizer.zero_grad()
        (nll + fastsb.kl_loss(model, dataset_size=len(x))).backward()
        optimizer.step()
        schedule.step()
        depth.step()
    return model


def main() -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())  # each process draws rows and structures of its own
    x, y = (torch.as_tensor(values).float() for values in periodic(1600, seed=0))
    for train in (with_fit, with_ddp):
        model = train(x[:1280], y[:1280])
        if dist.get_rank() == 0:
            errors = fastsb.sample(model, x[1280:], seed=0).mean(0).squeeze(-1) - y[1280:]
            depth, rmse = fastsb.summary(model).depth, errors.square().mean().sqrt()
            print(f"{train.__name__}: depth {depth}, test RMSE {rmse:.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
