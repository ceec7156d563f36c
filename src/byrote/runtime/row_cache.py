"""Numeric rows in the user cache directory, keyed by the 64-bit hash of the input that they were computed from."""

from collections.abc import Callable

import numpy as np
import safetensors

from byrote.runtime.cache import ChunkCache, get_cache_directory

_MAX_UNSORTED_KEYS = 2**16  # unsorted keys are in a dict, which takes ten times the memory of the sorted arrays


class RowCache:
    """A persistent map from keys to rows, which each process reads and writes independently."""

    def __init__(self, name: str) -> None:
        self._chunks = ChunkCache(get_cache_directory(name))
        self._chunk_names = [path.stem for path in get_cache_directory(name).glob("*.safetensors")]
        self._keys = np.zeros(1, np.uint64)
        self._chunk_indices = np.full(1, -1)  # for each key, an index into _chunk_names
        self._unsorted: dict[int, int] = {}
        stored_keys = [self._load_keys(chunk_name) for chunk_name in self._chunk_names]
        self._merge_keys(stored_keys, np.repeat(np.arange(len(stored_keys)), [len(keys) for keys in stored_keys]))

    def _load_keys(self, chunk_name: str) -> np.ndarray:
        try:
            with safetensors.safe_open(self._chunks.get_path(chunk_name), "np") as arrays:
                return arrays.get_tensor("keys")
        except (OSError, safetensors.SafetensorError):
            return self._keys[:0]

    def _merge_keys(self, keys: list[np.ndarray], chunk_indices: np.ndarray) -> None:
        order = np.argsort(merged_keys := np.concatenate([self._keys, *keys]), kind="stable")
        self._keys = merged_keys[order]
        self._chunk_indices = np.concatenate([self._chunk_indices, chunk_indices])[order]

    def get_rows(self, keys: np.ndarray, compute: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Return one row per key. `compute` receives the indices in `keys` of the distinct uncached keys."""
        key_indices = np.searchsorted(self._keys, keys, "right") - 1
        chunk_indices = {*self._chunk_indices[key_indices[self._keys[key_indices] == keys]].tolist()}
        chunk_indices |= {self._unsorted.get(key, -1) for key in keys.tolist()}
        rows_by_key: dict[int, np.ndarray] = {}
        for chunk_index in sorted(chunk_indices - {-1}):
            if arrays := self._chunks.load(self._chunk_names[chunk_index]):
                rows_by_key.update(zip(arrays["keys"].tolist(), arrays["rows"], strict=True))
        missing_indices = np.array(
            [*{key: index for index, key in enumerate(keys.tolist()) if key not in rows_by_key}.values()]
        )
        if len(missing_indices):
            self._store(keys[missing_indices], rows := compute(missing_indices))
            rows_by_key.update(zip(keys[missing_indices].tolist(), rows, strict=True))
        return np.stack([rows_by_key[key] for key in keys.tolist()])

    def _store(self, keys: np.ndarray, rows: np.ndarray) -> None:
        self._chunks.save(name := f"{int(keys[0]):016x}-{len(keys)}", {"keys": keys, "rows": rows})
        self._unsorted.update(dict.fromkeys(keys.tolist(), len(self._chunk_names)))
        self._chunk_names.append(name)
        if len(self._unsorted) > _MAX_UNSORTED_KEYS:
            self._merge_keys([np.array([*self._unsorted], np.uint64)], np.array([*self._unsorted.values()]))
            self._unsorted.clear()
