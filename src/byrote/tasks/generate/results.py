"""The result of `byrote.generate`."""

from dataclasses import dataclass

from byrote.runtime.results import RunIdentity

IMAGES_NAME = "images"


@dataclass(frozen=True, kw_only=True, repr=False)
class GenerateResult(RunIdentity):
    """The result of `byrote.generate`. Its `settings` record how the images were generated.

    Attributes:
        n_prompts: Number of prompts.
        n_images: Number of image files. Each frame of a video counts.
        images: The directory of the images and their metadata.jsonl, relative to the output directory.
        previews: The first images, as data URIs.
        preview_prompts: Their prompts.

    Example:
        >>> import byrote
        >>> byrote.generate("testbed", ["a dark coat"], out="generated", count=2).n_images
        2
    """

    command: str = "generate"
    n_prompts: int
    n_images: int
    images: str = IMAGES_NAME
    previews: list[str]
    preview_prompts: list[str]

    def __repr__(self) -> str:
        return f"GenerateResult({self.n_images:,} images of {self.n_prompts:,} prompts)"
