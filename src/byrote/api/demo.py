"""`byrote.demo`."""

from dataclasses import asdict
from functools import partial
from pathlib import Path

from byrote.api.audit import audit
from byrote.api.results import run_and_save
from byrote.api.sweep import sweep
from byrote.diffusion import item_losses, sample
from byrote.lab.digits import split_digits, train_digits
from byrote.lab.results import DemoCheckpoint, DemoResult
from byrote.lab.training import make_log_spaced_steps
from byrote.runtime import process_group
from byrote.runtime.atomic import write_array
from byrote.runtime.cache import ChunkCache
from byrote.runtime.context import RunContext
from byrote.runtime.output_lock import StrPath
from byrote.runtime.ownership import OwnedFiles
from byrote.runtime.progress import Progress, ignore_progress
from byrote.runtime.results import RunIdentity, check_seed, mark_shareable

DEFAULT_STEPS = (50, 10_000)
SWEEP_DIRECTORY_NAME = "sweep"  # subdirectory of `out` for the sweep's result
_SAMPLE_COUNT = 1_000
_CHECKPOINT_COUNT = 9
_ARRAY_NAMES = ("train", "holdout", "early", "late")
_TOLERANCE = 0.15  # the data set is too small to bound the excess below the default of 0.1


def demo(
    out: StrPath,
    *,
    seed: int = 0,
    steps: tuple[int, int] = DEFAULT_STEPS,
    shareable: bool = False,
    overwrite: bool = False,
    progress: Progress = ignore_progress,
) -> DemoResult:
    """Train a small diffusion model on digits, audit an early and a late checkpoint, and sweep the run.

    Args:
        out: Output directory. It receives result.json and report.html, the sweep's result in sweep/, the weights in
            checkpoints/ and the audited arrays in data/.
        seed: Random seed of the split, the training and the sampling.
        steps: Training steps of the early and the late checkpoint.
        shareable: Omit images from the result, and the checkpoints and arrays from `out`.
        overwrite: Replace the result of a different run in `out`.
        progress: Callback, called as `progress(stage, done, total)`.

    Returns:
        The two audits in `checkpoints`, and the sweep in `sweep`.

    Raises:
        InputError: `seed` is out of range, the call runs in a group of several processes, or `out` cannot be written
            or holds a different run.

    Example:
        >>> import byrote
        >>> result = byrote.demo("demo")  # doctest: +SKIP
        >>> [checkpoint.name for checkpoint in result.checkpoints]  # doctest: +SKIP
        ['early', 'late']
    """
    process_group.require_single_process("The demo")
    settings = {"early_step": steps[0], "late_step": steps[1]}
    identity = mark_shareable(RunIdentity(command="demo", seed=check_seed(seed), settings=settings), shareable)
    return run_and_save(identity, partial(_run_demo, identity, steps, out, overwrite), out, overwrite, progress)


def _run_demo(
    identity: RunIdentity, steps: tuple[int, int], out: StrPath, overwrite: bool, context: RunContext
) -> DemoResult:
    directory, progress, seed = context.directory, context.progress, identity.seed
    assert directory is not None
    data_files = OwnedFiles(directory, "demo data", [f"data/{name}.npy" for name in _ARRAY_NAMES])
    data_files.check_replaceable(overwrite)
    train, unseen = split_digits(seed)
    holdout = unseen[: len(train)]
    checkpoint_steps = make_log_spaced_steps(*steps, _CHECKPOINT_COUNT)
    denoisers = train_digits(train, checkpoint_steps, seed, ChunkCache(directory / "checkpoints"), progress)
    models = dict(zip(checkpoint_steps, denoisers, strict=True))
    arrays = {"train": train, "holdout": holdout}
    checkpoints = []
    for name, step in (("early", checkpoint_steps[0]), ("late", checkpoint_steps[-1])):
        denoiser = models[step]
        arrays[name] = sample(denoiser, _SAMPLE_COUNT, seed=seed).clamp(-1, 1)
        times = range(5, denoiser.schedule.steps, 10)
        train_loss, test_loss = (float(item_losses(denoiser, x, times, seed=seed).mean()) for x in (train, holdout))
        result = audit(train, arrays[name], holdout, seed=seed, shareable=identity.is_shareable, progress=progress)
        checkpoints.append(DemoCheckpoint(name, step, train_loss, test_loss, result))
    data_files.write(
        {f"data/{name}.npy": partial(write_array, array=arrays[name].numpy()) for name in _ARRAY_NAMES}, overwrite
    )
    sweep_result = sweep(
        models,
        train,
        unseen,
        tolerance=_TOLERANCE,
        seed=seed,
        shareable=identity.is_shareable,
        out=Path(out, SWEEP_DIRECTORY_NAME),
        overwrite=overwrite,
        progress=progress,
    )
    return DemoResult(**asdict(identity), checkpoints=checkpoints, sweep=sweep_result)
