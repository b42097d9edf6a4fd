"""Trains several networks side by side, each with its own weights, batches and optimiser."""

import collections
import copy
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from fastsb.kernels import cpu, limit_torch_threads
from fastsb.nn import is_builtin, members_of
from fastsb.training._fused_step import NetworkStep, StepDraws
from fastsb.training._likelihood import Likelihood
from fastsb.training._stand_ins import StandIn
from fastsb.training._steps import Block, Losses, Step


class Member(NamedTuple):
    """A network that trains by itself.

    Attributes:
        root: A container of the model and the likelihood, under the names that a checkpoint knows
            them by.
        row_map: The row map of the stand-in that the member belongs to, or None for a part of the
            model.
    """

    model: nn.Module
    likelihood: Likelihood
    root: nn.Module
    row_map: Tensor | None = None


def split_into_members(
    model: nn.Module, likelihood: Likelihood, stand_ins: Sequence[StandIn]
) -> list[Member]:
    """Return the parts of the model, of which any but an ensemble has one, and then the stand-ins'.

    Each learns a noise scale of its own, so that no two threads write to one parameter. A
    likelihood of the user's is shared by the parts of the model, as its parameters are a result.
    """
    members: list[Member] = []
    for number, network in enumerate(members_of(model)):
        member_likelihood = (
            copy.deepcopy(likelihood) if number and is_builtin(likelihood) else likelihood
        )
        named = nn.ModuleDict({"members": nn.ModuleDict({str(number): network})})
        parts = {
            "model": model if network is model else named,
            f"likelihood{number or ''}": member_likelihood,
        }
        members.append(Member(network, member_likelihood, nn.ModuleDict(parts)))
    for stand_in in stand_ins:
        for network in members_of(stand_in.network):
            number, member_likelihood = len(members), copy.deepcopy(likelihood)
            parts = {f"stand_in{number}": network, f"likelihood{number}": member_likelihood}
            members.append(
                Member(network, member_likelihood, nn.ModuleDict(parts), stand_in.row_map)
            )
    return members


def _mean_losses(losses: Sequence[Losses], counted: int) -> Losses:
    """Average the losses of the first `counted` members.

    If any member has diverged, the steps end there and the last loss is not finite.
    """
    steps = [*zip(*(member_losses.totals for member_losses in losses), strict=False)]
    totals = [sum(step[:counted]) / counted for step in steps]
    totals[-1] = totals[-1] + 0 * sum(steps[-1][counted:])
    return Losses(totals, losses[0].last_kl, losses[0].winner_kls)


class MembersInTurn(Step):
    """Takes one step of each member after another.

    Args:
        steps: The step object of each member.
        row_maps: For each member, the row that it takes in place of each that a block names. If
            there are none, the members share their batches.
        counted: The number of members, at the start of the list, that are the model's. Only their
            losses are reported.
    """

    most_steps = 1
    runs_ahead = False

    def __init__(self, steps: Sequence[Step], row_maps: Sequence[Tensor], counted: int) -> None:
        self._steps, self._row_maps, self._counted = steps, row_maps, counted
        self.route, self.reason = steps[0].route, steps[0].reason

    def is_current(self) -> bool:
        return all(step.is_current() for step in self._steps)

    def _own_rows(self, block: Block, member: int) -> Tensor | None:
        if block.rows is None or not self._row_maps:
            return block.rows
        return self._row_maps[member].index_select(0, block.rows)

    def take(self, block: Block) -> Losses:
        losses = []
        for member, step in enumerate(self._steps):
            member_block = block._replace(
                rows=self._own_rows(block, member), draws=[step.draw(block.sizes)]
            )
            losses.append(step.take(member_block))
        self.route, self.reason = self._steps[0].route, self._steps[0].reason
        return _mean_losses(losses, self._counted)


class MembersInThreads(MembersInTurn):
    """Hands fused members whole blocks. A thread takes a member at a time, and meets no other."""

    most_steps = 1 << 16
    runs_ahead = True

    @staticmethod
    def suits(steps: Sequence[Step], members: Sequence[Member]) -> bool:
        """Return whether no member's result depends on when the others take their steps."""
        if not all(isinstance(step, NetworkStep) and step.draws_only_seeds for step in steps):
            return False
        written = [t for step in cast(Sequence[NetworkStep], steps) for t in step.parameters]
        written += [buffer for member in members for buffer in member.model.buffers()]
        return len({*written}) == len(written)

    def draw(self, sizes: Sequence[int]) -> Tensor:
        """Return the seeds (steps, members, seeds), which do not depend on where a block ends."""
        first = cast(NetworkStep, self._steps[0])
        return first.draw_seeds(len(sizes) * len(self._steps)).unflatten(0, (len(sizes), -1))

    def take(self, block: Block) -> Losses:
        steps = cast(Sequence[NetworkStep], self._steps)
        seeds, threads = torch.cat(cast(list[Tensor], block.draws)), cpu.get_num_threads()
        # On rows of another form the members take the general route, and share a generator.
        workers = min(threads, len(steps)) if steps[0].knows_form_of(block.x) else 1
        # With as many parts as it takes to share the members out evenly, no thread stands idle.
        parts = block.split(workers // math.gcd(workers, len(steps)))
        seeds_of_parts = seeds.split([len(part.sizes) for part in parts])
        done: list[list[Losses]] = [[] for _ in steps]
        waiting = collections.deque(range(len(steps)))

        def work() -> None:
            with cpu.using_threads(threads // workers), limit_torch_threads(1):
                while True:
                    try:
                        member = waiting.popleft()
                    except IndexError:
                        return
                    part, own_seeds = parts[len(done[member])], seeds_of_parts[len(done[member])]
                    draws = [StepDraws(own_seeds[:, member].contiguous(), [])]
                    member_block = part._replace(rows=self._own_rows(part, member), draws=draws)
                    done[member].append(losses := steps[member].take(member_block))
                    if len(done[member]) < len(parts) and math.isfinite(losses.totals[-1]):
                        waiting.append(member)

        with ThreadPoolExecutor(max(workers - 1, 1)) as pool:
            helpers = [pool.submit(work) for _ in range(workers - 1)]
            work()
            for helper in helpers:
                helper.result()
        return _mean_losses(
            [
                Losses(
                    [t for part in member_result for t in part.totals], member_result[-1].last_kl
                )
                for member_result in done
            ],
            self._counted,
        )
