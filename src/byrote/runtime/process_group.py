"""Data parallelism across the processes that `torchrun` or `accelerate launch` starts.

All processes run the same code on the same inputs. Each computes a part of any divisible job and receives the whole
result, so they stay synchronized. Only rank 0 reads or writes the output directory. Without a process group, each
function here computes locally. Exchanged values are arrays or JSON-serializable values; a tuple arrives as a list.
"""

import atexit
import io
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import msgspec
import numpy as np

from byrote import errors
from byrote.errors import InputError

_TIMEOUT = timedelta(days=7)  # for a slow process; a dead one closes its connection, which is detected immediately
_EXIT_OPERATION = "exit"


class _Message(msgspec.Struct):
    operation_id: str  # equal in all processes while they are synchronized
    value: Any = None
    error: tuple[str, str] | None = None  # (class name, message)


@dataclass
class _ProcessGroup:
    torch_group: Any
    rank: int
    size: int
    is_closed: bool = False

    def exchange(self, message: _Message) -> list[Any]:
        """Send `message` to all ranks, and return each rank's value or raise the first error."""
        messages = [_DECODER.decode(payload) for payload in self._all_gather(_ENCODER.encode(message))]
        self.is_closed = any(received.operation_id == _EXIT_OPERATION for received in messages)
        for received in messages:
            if received.error:
                raise getattr(errors, received.error[0], InputError)(received.error[1])
        if any(received.operation_id != message.operation_id for received in messages):
            raise InputError("The processes have different inputs. Pass the same files and options to all of them.")
        return [received.value for received in messages]

    def _all_gather(self, content: bytes) -> list[memoryview]:
        """Gather `content` from all ranks. torch's `all_gather_object` is avoided because it unpickles."""
        import torch

        def gather_arrays(local_array: np.ndarray) -> list[np.ndarray]:
            tensors = [torch.from_numpy(np.empty_like(local_array)) for _ in range(self.size)]
            torch.distributed.all_gather(tensors, torch.from_numpy(local_array), self.torch_group)
            return [tensor.numpy() for tensor in tensors]

        try:
            lengths = np.concatenate(gather_arrays(np.array([len(content)])))
            padded = np.pad(np.frombuffer(content, np.uint8), (0, lengths.max() - len(content)))
            return [array[:length].data for array, length in zip(gather_arrays(padded), lengths, strict=True)]
        except RuntimeError as error:
            self.is_closed = True
            raise InputError("Another process has stopped. Run the same command again to resume.") from error


def _encode_array(array: np.ndarray) -> msgspec.msgpack.Ext:
    np.save(buffer := io.BytesIO(), array, allow_pickle=False)
    return msgspec.msgpack.Ext(0, buffer.getvalue())


_ENCODER = msgspec.msgpack.Encoder(enc_hook=_encode_array)
_DECODER = msgspec.msgpack.Decoder(_Message, ext_hook=lambda _, content: np.load(io.BytesIO(content)))
_current_group: ContextVar[_ProcessGroup | None] = ContextVar("process_group", default=None)


@contextmanager
def all_processes() -> Iterator[None]:
    """Distribute byrote calls across the processes that `torchrun` or `accelerate launch` started.

    Inside this context manager, every process must make the same calls with the same inputs, and every process
    receives the results. Only rank 0 reads or writes the output directory. Outside it, a call runs in the calling
    process only, so one process of a training job can run an audit while the others wait.

    It has no effect if `WORLD_SIZE` is unset or 1, or inside another `all_processes`. It initializes
    `torch.distributed` if the caller has not.

    Raises:
        InputError: In every process, if one process raises it, if the processes' calls or inputs differ, or if a
            process has stopped.

    Example:
        In a script started with `torchrun --nproc-per-node=2 script.py`::

            with byrote.all_processes():
                result = byrote.audit("train/", "generated/", "holdout/", out="audit")
    """
    if _current_group.get() or int(os.environ.get("WORLD_SIZE", 1)) < 2:
        yield
        return
    import torch
    from torch import distributed

    # Initialize once only: under torchrun, a second call would reuse the first one's addresses.
    if not distributed.is_initialized():
        distributed.init_process_group()
        atexit.register(lambda: distributed.destroy_process_group() if distributed.is_initialized() else None)
        if torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    torch_group = distributed.new_group(backend="gloo", timeout=_TIMEOUT)
    group = _ProcessGroup(torch_group, distributed.get_rank(), distributed.get_world_size())
    token = _current_group.set(group)
    try:
        yield
        group.exchange(_Message(_EXIT_OPERATION))
    except InputError as error:
        if not group.is_closed:  # the other ranks may not have raised it, and would block
            with suppress(InputError):
                group.exchange(_Message(_EXIT_OPERATION, error=(type(error).__name__, str(error))))
        raise
    finally:
        _current_group.reset(token)
        distributed.destroy_process_group(torch_group)


def get_size() -> int:
    """Return the number of processes, which is 1 outside `all_processes`."""
    return group.size if (group := _current_group.get()) else 1


def get_rank() -> int:
    """Return this process's rank, which is 0 outside `all_processes`."""
    return group.rank if (group := _current_group.get()) else 0


def require_single_process(task_name: str) -> None:
    """Raise InputError, naming `task_name`, if the process group has several processes."""
    if get_size() > 1:
        raise InputError(f"{task_name} supports only one process. Start it without torchrun or accelerate launch.")


def all_gather[Value](compute: Callable[[], Value], operation_id: str) -> list[Value]:
    """Call `compute` in every process, and return the results in rank order.

    No process group is active inside `compute`. An `InputError` in one process is raised in all.
    """
    if (group := _current_group.get()) is None:
        return [compute()]
    token = _current_group.set(None)
    try:
        message = _Message(operation_id, compute())
    except InputError as error:
        message = _Message(operation_id, error=(type(error).__name__, str(error)))
    finally:
        _current_group.reset(token)
    return group.exchange(message)


def run_on_rank_zero[Value](compute: Callable[[], Value]) -> Value:
    """Call `compute` on rank 0 only, and return its result in every process."""
    is_rank_zero = get_rank() == 0
    return all_gather(lambda: compute() if is_rank_zero else None, "rank zero")[0]  # type: ignore[return-value]


def map_across_ranks[Job, Value](
    jobs: Sequence[Job], compute: Callable[[Sequence[Job]], Iterable[Value]], operation_id: str = ""
) -> Iterator[Value]:
    """Distribute `jobs` across the ranks, and yield every job's result in order.

    `compute` receives the jobs of one rank and yields their results one at a time.
    """
    local_results = iter(compute(jobs[get_rank() :: get_size()]))
    operation_id = f"{len(jobs)} jobs {operation_id}"
    for start in range(0, len(jobs), get_size()):
        results = all_gather(lambda: next(local_results, None), operation_id)
        yield from results[: len(jobs) - start]  # type: ignore[misc]
