"""The container of model files and checkpoints: safetensors, with a versioned JSON header.

It lies below `fastsb.io` because `fit` writes checkpoints. See docs/how-it-works/formats.md.
"""

import hashlib
import json
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastsb._types import JsonObject

Header = JsonObject
Tensors = dict[str, Tensor]
Contents = TypeVar("Contents")

_OWNERS = {
    "fastsb.model": "a model file, for load",
    "fastsb.checkpoint": "a training checkpoint, for fit",
}


def as_json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"), default=lambda number: number.item())


def as_bytes(tensor: Tensor) -> NDArray[np.uint8]:
    # The new axis has the stride of 1 that `view` needs, which a tensor of one value may lack.
    return tensor.cpu().contiguous().flatten()[:, None].view(torch.uint8).numpy().ravel()


def fingerprint(*tensors: Tensor) -> str:
    """Return the first 16 hex digits of the SHA-256 of the tensors' bytes."""
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(as_bytes(tensor).data)
    return digest.hexdigest()[:16]


def checksum(header: Header | str, tensors: Tensors) -> str:
    """Return the SHA-256 of a header and of the tensors' names, dtypes, shapes and values.

    A header's keys are sorted first. Pass it as JSON text if their order has a meaning.
    """
    values = fingerprint(*(tensors[name] for name in sorted(tensors)))
    layout = {name: [str(tensor.dtype), *tensor.shape] for name, tensor in tensors.items()}
    text = json.dumps([header, layout, values], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()


class FileFormat(NamedTuple):
    """A kind of file.

    `key` names its header in the metadata, and versions before `checked_from` have no checksum.
    """

    name: str
    key: str
    newest: int
    checksum: Callable[[Header, Tensors], str]
    refusal: str
    remedy: str
    checked_from: int = 1

    def write(self, header: Header, tensors: Tensors) -> bytes:
        """Return the file's bytes.

        The header must hold the version, and the tensors must be contiguous, on the CPU and in
        separate memory.
        """
        from safetensors.torch import save

        # The checksum must cover the header as `read` will see it.
        header = json.loads(as_json(header))
        header.pop("checksum", None)
        header["checksum"] = self.checksum(header, tensors)
        return save(tensors, {self.key: as_json(header)})

    def read(
        self, data: bytes, source: object, build: Callable[[Header, Tensors], Contents]
    ) -> Contents:
        """Parse a whole file and return what `build` makes of it.

        Any failure is a ValueError that names `source`.
        """
        header, tensors = self._parse(data, source)
        try:
            checked = header["version"] not in range(1, self.checked_from) or "checksum" in header
            if checked and header.pop("checksum") != self.checksum(header, tensors):
                raise ValueError("it is damaged: its checksum does not match its contents")
            return build(header, tensors)
        except Exception as error:  # Constructors fail in many ways on a damaged file's arguments.
            raise self._refused(source, error) from error

    def _refused(self, source: object, cause: object) -> ValueError:
        return ValueError(f"{source} {self.refusal} ({cause}); {self.remedy}")

    def _parse(self, data: bytes, source: object) -> tuple[Header, Tensors]:
        from safetensors import SafetensorError
        from safetensors.torch import load

        foreign = f"it is not a fastsb {self.name}"
        if data[8:9] != b"{":
            pickled = data.startswith((b"PK", b"\x80"))
            hint = ": it looks like a pickle, which fastsb never loads" * pickled
            raise self._refused(source, foreign + hint)
        try:
            tensors, length = load(data), int.from_bytes(data[:8], "little")
            metadata = json.loads(data[8 : 8 + length]).get("__metadata__") or {}
            header = json.loads(metadata[self.key]) if self.key in metadata else None
            newer = header is not None and header["version"] > self.newest
        except (SafetensorError, KeyError, TypeError, ValueError, RecursionError) as error:
            raise self._refused(source, f"it is truncated or damaged: {error}") from error
        if header is None:
            kinds = (kind for key, kind in _OWNERS.items() if key in metadata)
            kind = next(kinds, "another program's safetensors")
            raise self._refused(source, f"{foreign}, but {kind}")
        if newer:
            raise ValueError(
                f"{source} has {self.name} format {header['version']}, and this fastsb reads up to "
                f"{self.newest}; upgrade fastsb"
            )
        return header, tensors
