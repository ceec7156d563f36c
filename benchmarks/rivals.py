"""Four common metrics of copying, reimplemented on plain pixels. Larger means more copying."""

import numpy as np
from scipy.stats import mannwhitneyu

from byrote.search import VectorIndex
from byrote.tasks.audit.overlap import compute_overlap_kl

METRIC_NAMES = ("KL", "Z_U", "AuthPct", "1/3 rule")


class BaselineMetrics:
    def __init__(self, train, holdout):
        train = train.reshape(len(train), -1)
        self._index = VectorIndex([train])
        self._train_distances = self._index.search(train, k=1, exclude=np.arange(len(train))).distances[:, 0]
        self._holdout_distances = self.compute_distances(holdout)[:, 0]

    def compute_distances(self, images):
        """Return each image's distances to its two nearest training items, and the first item's own 1-NN distance."""
        neighbors = self._index.search(images.reshape(len(images), -1), k=2)
        return np.column_stack([neighbors.distances, self._train_distances[neighbors.ids[:, 0]]])

    def compute_statistics(self, distances):
        """Compute the four metrics, followed by the KL's sampling floor.

        They are the KL of Garnier-Brun et al., the negative of Meehan's Z_U, the fraction that Alaa's AuthPct calls
        inauthentic, and the count of samples under Yoon's rule d1/d2 < 1/3.
        """
        first, second, train_distances = distances.T
        m, n = len(first), len(self._holdout_distances)
        kl, floor = compute_overlap_kl(first, self._holdout_distances, True, np.random.default_rng(0))
        z_u = (mannwhitneyu(first, self._holdout_distances).statistic - m * n / 2) / np.sqrt(m * n * (m + n + 1) / 12)
        return [kl, float(-z_u), float(np.mean(first < train_distances)), int(np.sum(3 * first < second)), floor]
