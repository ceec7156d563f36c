"""`byrote.generate`."""

from typing import Any

from byrote.api.results import run_and_save
from byrote.data.prompts import read_prompt_arguments
from byrote.models.load import load
from byrote.runtime.output_lock import StrPath
from byrote.runtime.progress import Progress, ignore_progress
from byrote.tasks.generate.results import IMAGES_NAME, GenerateResult
from byrote.tasks.generate.workflow import Generation


def generate(
    model: Any,
    prompts: Any = None,
    *,
    out: StrPath,
    count: int = 1,
    steps: int | None = None,
    guidance: float | None = None,
    column: str | None = None,
    seed: int = 0,
    shareable: bool = False,
    overwrite: bool = False,
    progress: Progress = ignore_progress,
    **load_options: Any,
) -> GenerateResult:
    """Generate images with a pipeline's own scheduler, and write them to `out`/images for `audit` and `filter`.

    metadata.jsonl has each file's prompt, and the seed of the `torch.Generator` on the CPU that reproduces it.

    Args:
        model: A diffusers pipeline, or a name or path that `byrote.load` accepts.
        prompts: A string, a list of strings, a data frame, or the `Path` of a prompt file. None for DDPM.
        out: Output directory for images/, result.json and report.html. An interrupted call resumes from it.
        count: Number of samples per prompt.
        steps: Sampler steps. Defaults to the model's.
        guidance: Guidance scale. Defaults to the model's.
        column: Name of the prompt column in tabular input. Defaults to "prompt", "caption" or "text".
        seed: Random seed.
        shareable: Omit images and prompts from result.json and report.html. images/ still has both.
        overwrite: Replace the result of a different run in `out`.
        progress: Callback, called as `progress(stage, done, total)`.
        **load_options: Keyword arguments of `byrote.load`, such as `lora`, `resolution`, `scheduler`,
            `negative_prompt` and `offload`.

    Returns:
        The number of images, and the settings that they were generated with.

    Raises:
        InputError: An argument is invalid, or `out` cannot be written or holds a different run.

    Example:
        >>> import byrote
        >>> byrote.generate("testbed", ["a dark coat", "a sneaker"], out="generated", count=4)
        GenerateResult(8 images of 2 prompts)
    """
    texts = [] if prompts is None else read_prompt_arguments(prompts, column)
    job = Generation(load(model, **load_options), texts, count, steps, guidance, seed, shareable)
    return run_and_save(job.identity, job.run, out, overwrite, progress, extra_files={IMAGES_NAME: job.write_images})
