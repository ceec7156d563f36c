"""The context that a caller passes to a task: a progress callback and a cache location."""

from dataclasses import dataclass
from pathlib import Path

from byrote.runtime.cache import CACHE_DIRECTORY_NAME, ChunkCache
from byrote.runtime.progress import Progress, ignore_progress


@dataclass(frozen=True)
class RunContext:
    """A progress callback, and the directory that holds the run's caches.

    `directory` is set only if the run holds an output directory's lock or has a temporary directory.
    """

    progress: Progress = ignore_progress
    directory: Path | None = None

    def open_cache(self, *key: object) -> ChunkCache:
        """Open the cache for `key`, which must include every input that its chunks depend on.

        If `directory` is None, the cache stores nothing.
        """
        return ChunkCache(self.directory and self.directory / CACHE_DIRECTORY_NAME).open_subcache(*key)


NO_CONTEXT = RunContext()
