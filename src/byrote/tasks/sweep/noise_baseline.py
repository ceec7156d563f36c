"""Detection of samples that are more similar to noise than to real data. Noise has no copies, so it passes audits."""

import numpy as np

from byrote.features.pool import Pool

_ROW_COUNT = 250
_MIN_CONTRAST = 0.1  # fraction of the real items' distance; below it, distance cannot separate noise from data
_MIN_STANDARD_ERRORS = 6
_FAR_FRACTION = 0.7  # of the interval from the real items' distance to that of noise
_MIN_EXPLAINED_GAP = 0.2  # fraction of the variance that the real data's leading components explain beyond chance


class NoiseBaseline:
    """Compares real items with two kinds of noise: each feature sampled from its marginal, or uniformly."""

    def __init__(self, pool: Pool, seed: int) -> None:
        self.pool, self._seed = pool, seed
        rng, rows = np.random.default_rng([seed, 6]), pool.order[: 3 * _ROW_COUNT]
        real_rows, items = pool.index.get_rows(rows), pool.item_of_row[rows[:_ROW_COUNT]]
        real_distances = np.where(
            pool.multiplicities[items] > 1, 0, self._compute_distances(real_rows[:_ROW_COUNT], items)
        )
        self._real_distance = float(real_distances.mean())
        shuffled = self._shuffle_features(real_rows)
        if pool.space.is_continuous:
            uniform = rng.uniform(real_rows.min(axis=0), real_rows.max(axis=0), shuffled.shape).astype(real_rows.dtype)
        else:
            uniform = np.column_stack([rng.choice(np.unique(column), _ROW_COUNT) for column in real_rows.T])
        self._contrast = min(
            _compute_contrast(self._compute_distances(rows), real_distances) for rows in (shuffled, uniform)
        )
        self._min_explained = 0.0
        if pool.space.is_continuous and len(real_rows) >= 30:
            test_rows, fit_rows = np.split(real_rows, [len(real_rows) // 3])
            self._components = _fit_leading_components(fit_rows)
            real_explained, noise_explained = (self._compute_explained_variance(rows) for rows in (test_rows, shuffled))
            self._min_explained = (
                (real_explained + noise_explained) / 2 * (real_explained - noise_explained >= _MIN_EXPLAINED_GAP)
            )

    def is_noise(self, samples: np.ndarray, mean_distance: float) -> bool:
        """Test whether the encoded `samples`, at `mean_distance` from the real data, lack its structure.

        Distance alone would also reject samples that are far for another reason, such as the contrast of guidance.
        """
        gap = mean_distance - self._real_distance
        is_testable = gap > 0 and self._min_explained > 0
        if is_testable and self._compute_explained_variance(samples[: 4 * _ROW_COUNT]) < self._min_explained:
            return True
        return self._is_far(samples, gap)

    def _is_far(self, samples: np.ndarray, gap: float) -> bool:
        """Test whether `samples` are about as far as noise, and no closer than with their own features shuffled."""
        if gap < _FAR_FRACTION * self._contrast:
            return False
        shuffled_gap = float(self._compute_distances(self._shuffle_features(samples)).mean()) - self._real_distance
        return shuffled_gap - gap < (1 - _FAR_FRACTION) * max(self._contrast, gap)

    def _compute_explained_variance(self, rows: np.ndarray) -> float:
        centered = rows - rows.mean(axis=0, dtype=np.float64)
        return float(np.square(centered @ self._components).sum() / (np.square(centered).sum() or np.inf))

    def _shuffle_features(self, rows: np.ndarray) -> np.ndarray:
        indices = np.random.default_rng([self._seed, 7]).integers(len(rows), size=(_ROW_COUNT, rows.shape[1]))
        return np.take_along_axis(rows, indices, 0)

    def _compute_distances(self, queries: np.ndarray, exclude: np.ndarray | None = None) -> np.ndarray:
        return self.pool.index.search(queries, k=1, augmenter=self.pool.space.augmenter, exclude=exclude).distances[
            :, 0
        ]


def _compute_contrast(noise_distances: np.ndarray, real_distances: np.ndarray) -> float:
    """Compute how much farther noise is than real items. Infinite if the two are indistinguishable."""
    contrast = float(noise_distances.mean() - real_distances.mean())
    standard_error = np.sqrt(noise_distances.var() / len(noise_distances) + real_distances.var() / len(real_distances))
    return (
        contrast
        if contrast > max(_MIN_CONTRAST * real_distances.mean(), _MIN_STANDARD_ERRORS * standard_error)
        else np.inf
    )


def _fit_leading_components(rows: np.ndarray) -> np.ndarray:
    """Fit the fewest principal components that explain half of the variance, shape (features, k)."""
    _, singular_values, components = np.linalg.svd(rows - rows.mean(axis=0, dtype=np.float64), full_matrices=False)
    variances = np.cumsum(singular_values**2)
    return components[: np.searchsorted(variances, variances[-1] / 2) + 1].T
