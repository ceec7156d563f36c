"""The conventions of fine-tuning datasets: captions beside the images, masks and caches."""

import posixpath
import re
from collections.abc import Callable, Mapping
from pathlib import Path

from byrote.data.files import read_text
from byrote.data.image_files import ImageFile

CAPTION_SUFFIXES = (".caption", ".txt")
_AUXILIARY_PATTERN = re.compile(r"-(mask|cond)label\.png$|(^|/)_(latent|t_e)_cache/", re.IGNORECASE)


def is_auxiliary_file(name: str) -> bool:
    """Test whether `name` is one of OneTrainer's masks, or in one of ai-toolkit's caches."""
    return bool(_AUXILIARY_PATTERN.search(name))


def find_sidecars(image_names: list[str], other_names: list[str]) -> dict[str, str]:
    """Map the name of each image that has a caption file to that file's name."""
    by_stem = {
        posixpath.splitext(name)[0]: name
        for suffix in reversed(CAPTION_SUFFIXES)
        for name in other_names
        if name.lower().endswith(suffix)
    }
    stems = ((name, posixpath.splitext(name)[0]) for name in (image_names if by_stem else ()))
    return {name: by_stem[stem] for name, stem in stems if stem in by_stem}


def read_caption(name: str, sidecars: Mapping[str, str], opener: Callable[[str], ImageFile], source: str) -> str | None:
    """Read the first line of the image's caption file, or else take the caption from kohya's `10_sks dog/`."""
    if name in sidecars and (text := read_text(opener(sidecars[name]), f"{source}: {sidecars[name]}").strip()):
        return text.splitlines()[0].strip()
    file = opener(name)
    match = re.fullmatch(r"\d+_(.+)", (file.absolute() if isinstance(file, Path) else Path(name)).parent.name)
    return match[1] if match else None
