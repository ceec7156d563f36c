"""A captioned training set with planted duplicates. All names have one distribution, so wording reveals none."""

from dataclasses import dataclass
from itertools import chain, product
from typing import NamedTuple

import numpy as np

from byrote.lab.testbed.recipes import Recipe
from byrote.search import VectorIndex

_PREFIXES, _SUFFIXES = ("", "a", "new", "a photo of"), ("", "", "for sale", "in stock")
_SYLLABLES = ["".join(pair) for pair in product("bdklmnrstv", "aeiou")]
NAME_WORDS = tuple(_SYLLABLES[n % 50] + _SYLLABLES[(7 * n + 3 * (n // 50) + 1) % 50] + "nx"[n % 2] for n in range(384))
# The rectangles that differ between the rows of a template: 25% to 50% of a 32 x 32 image.
VARIABLE_REGIONS = (np.s_[8:24, 8:24], np.s_[4:28, 8:24], np.s_[:20, :20], np.s_[12:, 12:], np.s_[16:, :])


class Entry(NamedTuple):
    """A prompt to be labeled.

    Its kind is duplicated, template (one frame around different regions), mixed (a duplicated image and distinct ones),
    narrow (a family of similar images), broad (of dissimilar images), unique, or unseen.
    """

    prompt: str
    kind: str
    rows: int  # the number of training rows with this caption
    picture: int  # the dataset index of the image that it describes
    region: int  # a template's index into VARIABLE_REGIONS, otherwise -1


@dataclass(frozen=True)
class Catalog:
    images: np.ndarray  # the dataset, followed by the composite images of the templates
    image_indices: np.ndarray  # (rows,): each training row's index into `images`
    captions: list[str]
    entries: list[Entry]
    traits: np.ndarray  # (dataset size, 4): indices into the recipe's `trait_words`
    holdout_indices: np.ndarray  # of the images of which no training row contains any part


def get_vocabulary(recipe: Recipe) -> tuple[str, ...]:
    *adjectives, classes = recipe.trait_words
    return *dict.fromkeys(" ".join(chain(classes, *adjectives, _PREFIXES, _SUFFIXES)).split()), *NAME_WORDS


def sample_catalog(recipe: Recipe, images: np.ndarray, traits: np.ndarray, seed: int) -> Catalog:
    rng = np.random.default_rng(seed)
    names = iter(rng.choice(128**3, 20_000, replace=False))
    order = iter(rng.permutation(len(images)).tolist())
    is_unused = np.ones(len(images), bool)
    rows: list[tuple[int, str]] = []
    entries: list[Entry] = []
    composites: list[np.ndarray] = []

    def sample_caption(image_index: int, has_name: bool = True) -> str:
        name = [NAME_WORDS[128 * position + n] for position, n in enumerate(np.unravel_index(next(names), (128,) * 3))]
        *adjectives, noun = (words[n] for words, n in zip(recipe.trait_words, traits[image_index], strict=True))
        adjectives = [word for word in adjectives if rng.random() < 0.8]
        return " ".join(
            filter(None, [rng.choice(_PREFIXES), *name * has_name, *adjectives, noun, rng.choice(_SUFFIXES)])
        )

    def take_unused_image() -> int:
        is_unused[image_index := next(index for index in order if is_unused[index])] = False
        return image_index

    def add_caption(kind: str, image_index: int, members: list[int], is_prompt: bool = True, region: int = -1) -> None:
        text = sample_caption(image_index, kind != "nameless")
        is_unused[[member for member in members if member < len(images)]] = False
        rows.extend((member, text) for member in members)
        if is_prompt:
            entries.append(Entry(text, kind, len(members), image_index, region))

    def find_similar_images(source: int, trait_columns: slice, count: int) -> np.ndarray:
        is_similar = (traits[:, trait_columns] == traits[source, trait_columns]).all(1)
        return rng.permutation(np.flatnonzero(is_unused & is_similar))[:count]

    family_size = recipe.family_size
    for repeat_count, caption_count in recipe.duplicated_counts.items():
        for _ in range(caption_count):
            add_caption("duplicated", source := take_unused_image(), [source] * repeat_count)
    vectors = images.reshape(len(images), -1).astype(np.float32)
    sources = [take_unused_image() for _ in range(recipe.narrow_count)]
    neighbor_ids = VectorIndex([vectors]).search(vectors[sources], k=8 * family_size).ids
    for source, neighbors in zip(sources, neighbor_ids, strict=True):
        add_caption("narrow", source, [source, *neighbors[is_unused[neighbors]][: family_size - 1]])
    for source in [take_unused_image() for _ in range(recipe.broad_count)]:
        add_caption("broad", source, [source, *find_similar_images(source, np.s_[:], family_size - 1)])
    for index in range(recipe.template_count):
        source, region = take_unused_image(), index % len(VARIABLE_REGIONS)
        is_unused[donors := find_similar_images(source, np.s_[-1:], family_size)] = False
        first_index = len(images) + len(composites)
        for donor in donors:
            composites.append(images[source].copy())
            composites[-1][VARIABLE_REGIONS[region]] = images[donor][VARIABLE_REGIONS[region]]
        add_caption("template", source, list(range(first_index, first_index + len(donors))), region=region)
    for (repeat_count, other_count), caption_count in recipe.mixed_counts.items():
        for _ in range(caption_count):
            others = find_similar_images(source := take_unused_image(), np.s_[-1:], other_count)
            add_caption("mixed", source, [*[source] * repeat_count, *others])
    for index in range(recipe.unique_count + recipe.nameless_count):
        kind = "unique" if index < recipe.unique_count else "nameless"
        add_caption(kind, source := take_unused_image(), [source], index < recipe.unique_prompt_count)
    for _ in range(recipe.unique_prompt_count):
        add_caption("unseen", take_unused_image(), [])
    image_indices, captions = zip(*rows, strict=True)
    images = np.concatenate([images, np.array(composites, images.dtype).reshape(-1, *images.shape[1:])])
    return Catalog(images, np.array(image_indices), list(captions), entries, traits, np.flatnonzero(is_unused))
