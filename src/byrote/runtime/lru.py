"""A bounded cache for values that are computed in batches, which `functools.lru_cache` cannot hold."""

import threading
from collections import OrderedDict


class LruCache[Key, Value]:
    """A thread-safe mapping that evicts the least recently used entry beyond `max_size`."""

    def __init__(self, max_size: int) -> None:
        self._max_size, self._entries, self._lock = max_size, OrderedDict[Key, Value](), threading.Lock()

    def get(self, key: Key) -> Value | None:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    def put(self, key: Key, value: Value) -> None:
        with self._lock:
            self._entries[key] = value
            if len(self._entries) > self._max_size:
                self._entries.popitem(last=False)
