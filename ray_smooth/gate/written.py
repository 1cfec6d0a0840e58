"""Reads a written shard back, once, for both its check and its digest."""

import hashlib
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO

from ray_smooth.checkpoint.shards import Shards
from ray_smooth.errors import GateError
from ray_smooth.utils.files import describe
from ray_smooth.utils.pulse import step_done
from ray_smooth.utils.records import short_digest

_BLOCK_BYTES = 1 << 22


def read_back(shard: Shards, checksums: Mapping[str, int], _: object) -> dict[str, Any]:
    """Raise unless each tensor has its checksum. Returns the file's entry for a listing."""
    (name,) = shard.files
    path, whole = shard.folder / name, hashlib.sha256()
    with path.open("rb") as file:
        for tensor, entry in sorted(shard.entries.items(), key=lambda item: item[1].start):
            whole.update(file.read(max(entry.start - file.tell(), 0)))  # the header
            found = 0
            for block in _blocks(file, entry.size):
                whole.update(block)
                found = zlib.crc32(block, found)
            if entry.size and found != checksums.get(tensor):
                raise GateError(
                    f"The gate failed: {tensor}, as written to {shard.folder.name}/{name}, is not "
                    "what was computed."
                )
        whole.update(file.read())
    return describe(path, short_digest(whole))


def _blocks(file: BinaryIO, size: int) -> Iterator[bytes]:
    for start in range(0, size, _BLOCK_BYTES):
        yield file.read(min(_BLOCK_BYTES, size - start))
        step_done()
