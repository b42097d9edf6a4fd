"""The base of fastsb's layers that have a batch norm built in."""

from torch import Tensor, nn


class BatchNormalised(nn.Module):
    """A layer that can train on its running statistics.

    torch's norms do that in eval(), but in these layers eval() would also stop the random draws.
    """

    running_mean: Tensor | None  # This is None if the layer was built without a norm.
    # If this is set, training uses the running statistics and does not update them.
    _statistics_are_fixed = False

    @property
    def _takes_batch_statistics(self) -> bool:
        return self.training and not self._statistics_are_fixed

    def _accept_initial_statistics(self) -> None:
        """Let the running statistics be used although no batch has updated them."""
