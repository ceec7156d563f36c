"""Disk caches of completed chunks, so that a killed run resumes with any number of processes."""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from itertools import islice, starmap
from pathlib import Path

import msgspec
import numpy as np
import platformdirs
import safetensors
import safetensors.numpy

from byrote.runtime import process_group
from byrote.runtime.atomic import write_atomically
from byrote.runtime.hashes import hash_json
from byrote.runtime.progress import Progress

Arrays = dict[str, np.ndarray]
CACHE_DIRECTORY_NAME = "work"  # the subdirectory of an output directory that holds disposable caches
_FINGERPRINT_NAME = "fingerprint"
_FINGERPRINT_TOLERANCE = 1e-4


def get_cache_directory(name: str) -> Path:
    return Path(os.environ.get("BYROTE_CACHE") or platformdirs.user_cache_dir("byrote")) / name


def concatenate_chunks(chunks: Iterable[Arrays]) -> Arrays:
    chunk_list = list(chunks)
    return {name: np.concatenate([chunk[name] for chunk in chunk_list]) for name in chunk_list[0]}


@contextmanager
def make_temporary_directory() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as directory:
        yield Path(directory)


def use_directory_or_temporary(directory: str | os.PathLike[str] | None) -> AbstractContextManager[Path]:
    return make_temporary_directory() if directory is None else nullcontext(Path(directory))


def load_or_compute[Record](path: Path, record_type: type[Record], compute: Callable[[], Record]) -> Record:
    """Load a dataclass from the JSON file `path`; if that is missing or invalid, compute the record and save it."""
    try:
        return msgspec.json.decode(path.read_bytes(), type=record_type)
    except (FileNotFoundError, msgspec.DecodeError):
        write_atomically(path, msgspec.json.encode(record := compute()))
        return record


class ChunkCache:
    """A directory of safetensors files, each written atomically. In a process group, only rank 0 accesses it.

    If `directory` is None, the cache stores nothing.
    """

    def __init__(self, directory: Path | None) -> None:
        self.directory = directory

    def open_subcache(self, *key: object) -> "ChunkCache":
        return ChunkCache(self.directory and self.directory / hash_json(key))

    def get_path(self, name: str) -> Path:
        assert self.directory is not None
        return self.directory / f"{name}.safetensors"

    def list_names(self, prefix: str = "") -> list[str]:
        if (directory := self.directory) is None:
            return []
        return process_group.run_on_rank_zero(
            lambda: sorted(path.stem for path in directory.glob(f"{prefix}*.safetensors"))
        )

    def save(self, name: str, arrays: Arrays) -> None:
        if self.directory is not None:
            contiguous = {key: np.array(array, order="C") for key, array in arrays.items()}
            process_group.run_on_rank_zero(
                lambda: write_atomically(self.get_path(name), safetensors.numpy.save(contiguous))
            )

    def load(self, name: str) -> Arrays | None:
        """Load a chunk, or return None if it is missing or corrupt and must be computed."""

        def read_file() -> Arrays | None:
            try:
                return safetensors.numpy.load_file(self.get_path(name))
            except (OSError, safetensors.SafetensorError):
                return None

        return None if self.directory is None else process_group.run_on_rank_zero(read_file)

    def discard(self, prefix: str) -> None:
        for name in self.list_names(prefix):
            process_group.run_on_rank_zero(self.get_path(name).unlink)

    def clear(self) -> None:
        self.discard("")

    def validate(self, fingerprint: np.ndarray) -> None:
        """Discard all chunks unless the stored fingerprint equals `fingerprint`, up to cross-machine rounding."""

        def clear_if_stale() -> None:
            stored = (self.load(_FINGERPRINT_NAME) or {}).get("values", np.empty(0))
            tolerance = _FINGERPRINT_TOLERANCE * np.abs(fingerprint).max(initial=0, where=np.isfinite(fingerprint))
            if stored.shape != fingerprint.shape or not np.allclose(stored, fingerprint, 0, tolerance, equal_nan=True):
                self.clear()
                self.save(_FINGERPRINT_NAME, {"values": fingerprint})

        process_group.run_on_rank_zero(clear_if_stale)

    def map_jobs[Job](self, jobs: Iterable[tuple[str, Job]], compute: Callable[[Job], Arrays]) -> Iterator[Arrays]:
        """Yield the cached chunk of each (name, job) pair, calling `compute(job)` on a cache miss.

        Jobs run in rounds, with one job per process.
        """
        remaining_jobs = iter(jobs)
        while round_jobs := list(islice(remaining_jobs, process_group.get_size())):
            yield from self._process_round(round_jobs, compute)

    def _process_round[Job](self, round_jobs: list[tuple[str, Job]], compute: Callable[[Job], Arrays]) -> list[Arrays]:
        names = [name for name, _ in round_jobs]
        stored = process_group.run_on_rank_zero(lambda: {name: arrays for name in names if (arrays := self.load(name))})
        missing_jobs = {name: job for name, job in round_jobs if name not in stored}
        results = process_group.map_across_ranks([*missing_jobs.values()], partial(map, compute), str(names))
        computed = dict(zip(missing_jobs, results, strict=True))
        process_group.run_on_rank_zero(lambda: list(starmap(self.save, computed.items())))
        return [(stored | computed)[name] for name in names]

    def map_texts(
        self,
        texts: Sequence[str],
        chunk_size: int,
        compute: Callable[[list[str]], Arrays],
        stage: str,
        progress: Progress,
    ) -> Iterator[Arrays]:
        """Yield `compute` of each chunk of `chunk_size` texts.

        A chunk's cache key is the hash of its texts. `stage` is only a progress label.
        """
        batches = (list(texts[start : start + chunk_size]) for start in range(0, len(texts), chunk_size))
        progress(stage, 0, len(texts))
        for chunk_count, arrays in enumerate(
            self.map_jobs(((hash_json(batch), batch) for batch in batches), compute), 1
        ):
            progress(stage, min(chunk_count * chunk_size, len(texts)), len(texts))
            yield arrays
