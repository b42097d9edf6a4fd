"""A setting that a `with` block overrides."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

Value = TypeVar("Value")


class Override(threading.local, Generic[Value]):
    """A setting that a `with` block overrides for the calling thread.

    `value` is None outside any block.
    """

    value: Value | None = None

    @contextmanager
    def using(self, value: Value) -> Iterator[None]:
        outer, self.value = self.value, value
        try:
            yield
        finally:
            self.value = outer
