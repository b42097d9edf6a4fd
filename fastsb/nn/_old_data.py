"""Opens the pickles, state_dicts and checkpoints of layers that earlier releases stored.

Unpickling restores an object's attributes without calling its constructor. Each class here is a
base of the class that it is named after, and supplies the attributes that an older pickle lacks.
"""

import math
from collections.abc import Mapping

from torch import Tensor, nn

# Release 0.2.0 took the layers of these classes for residual blocks, and no others. The last is the
# base class of the layers in Hugging Face's transformers.
_CLASSES_KNOWN_AS_RESIDUAL = {
    "TransformerEncoderLayer",
    "TransformerDecoderLayer",
    "GradientCheckpointingLayer",
}


class OldSticks:
    """Migrates the sticks of earlier releases.

    Release 0.1.0 did not cap the keep rates.
    """

    max_keep_rate = 1.0

    @staticmethod
    def _stores_prefixes(log_a: Tensor) -> bool:
        """Return whether these stored logarithms are those of a search.

        During a search, release 0.2.0 kept its draws of prefixes in the parameters.
        """
        return bool(log_a.max() < math.log(1e-3))


class OldResidualLayers:
    """Migrates the residual layers of earlier releases.

    Release 0.1.0 had one activation and no layer norm, and 0.2.0 had one initialisation.
    """

    activation, layer_norm, initialisation = "leaky_relu", False, "near_identity"


class OldStackSummary:
    """Migrates a stack's summary from an earlier release.

    Release 0.1.0 did not report the depth that the data support.
    """

    def __setstate__(self, state: dict[str, tuple[float, ...]]) -> None:
        # Such a pickle has no sticks to judge by, but only data raise a keep rate this far.
        supported = sum(rate >= 0.95 for rate in state["keep_rates"])
        vars(self).update({"supported_depth": supported, **state})


class OldAdaptiveDepth:
    """Migrates an `AdaptiveDepth` of an earlier release.

    Release 0.1.0 ran every block in eval(), and added the input to every block's output.

    Release 0.2.0 chose `adds_residual` by the blocks' class, and its state_dicts, of version 2, do
    not record the choice.
    """

    blocks: nn.ModuleList
    adds_residual: bool | None = False
    min_keep_rate, _infers_residual = 0.0, False

    def _adopt_residual(self, stored: bool | None) -> None:
        raise NotImplementedError

    def _unrecorded_residual(self) -> bool:
        """Return the `adds_residual` of a state_dict that does not record it."""
        return any(
            kind.__name__ in _CLASSES_KNOWN_AS_RESIDUAL
            for block in self.blocks
            for kind in type(block).__mro__
        )

    def _match_first_version(self) -> None:
        """Compute as release 0.1.0 did, since its weights are about to be loaded."""
        self.min_keep_rate = 0.0
        self._adopt_residual(False)

    def _match_unrecorded_state(self, metadata: Mapping[str, object]) -> None:
        """Compute as the release did that wrote a state_dict with this metadata."""
        if metadata.get("version") == 1:
            self._match_first_version()
        else:
            self._adopt_residual(self._unrecorded_residual())
