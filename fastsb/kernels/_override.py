"""A setting that a `with` block overrides."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from fastsb._types import Option


class Override(threading.local):
    """A setting that a `with` block overrides for the calling thread.

    `value` is None outside any block.
    """

    value: Option = None

    @contextmanager
    def using(self, value: Option) -> Iterator[None]:
        outer, self.value = self.value, value
        try:
            yield
        finally:
            self.value = outer
