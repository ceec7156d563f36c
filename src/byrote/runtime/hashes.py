"""Short, stable content hashes."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

import msgspec
import numpy as np
import xxhash


def hash_bytes(content: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(content)


def hash_json(value: object) -> str:
    """Hash any JSON-serializable value, independently of its key order."""
    return hash_bytes(msgspec.json.encode(value, order="sorted"))


def hash_files(paths: Iterable[Path]) -> str:
    """Hash the contents of the files in the given order, independently of their names."""
    digest = xxhash.xxh3_128()
    for path in paths:
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()


def hash_arrays(arrays: Iterable[np.ndarray]) -> str:
    digest = xxhash.xxh3_128()
    for array in arrays:
        digest.update(f"{array.dtype}{array.shape}".encode())
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


def hash_text(text: str) -> str:
    return f"hash:{hash_json(text)[:16]}"
