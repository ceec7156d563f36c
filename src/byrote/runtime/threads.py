"""Thread parallelism over the cores that this process may use."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numba


def get_thread_count() -> int:
    """Return `NUMBA_NUM_THREADS` (by default all cores) divided among the launcher's processes on this machine."""
    return max(numba.config.NUMBA_NUM_THREADS // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1)


def map_in_threads[Job, Result](compute: Callable[[Job], Result], jobs: Iterable[Job]) -> Iterator[Result]:
    """Map `compute` over `jobs` in a thread pool, preserving order.

    At most two jobs per thread are submitted ahead of the consumer, so memory stays bounded and an error stops the map.
    """
    worker_count = get_thread_count()
    futures: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(worker_count) as executor:
        for job in jobs:
            futures.append(executor.submit(compute, job))
            if len(futures) > 2 * worker_count:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()
