"""Low-dimensional sketches of vectors, whose distances never exceed the true distances.

A centered vector x becomes (Px, |x - Px|), with P its leading principal components. By Cauchy-Schwarz
the sketches' dot product is at least the vectors', so they bound the distance from below. Real data
has most of its variance in a few components, which makes the bound both cheap and tight.
"""

from dataclasses import dataclass

import numpy as np

from byrote.runtime.jit import jit_kernel

MAX_WIDTH = 512
_QUANTIZED_NORM = 32_000.0  # sketches are scaled to this norm: entries fit int16, dot products int32
_RESIDUAL_SLACK = 1e-4  # of |x|^2, which covers float32's error in |x|^2 - |Px|^2
# Rounding to integers moves a dot product by at most sqrt(MAX_WIDTH) / _QUANTIZED_NORM = 7.1e-4 of |x||q|.
# Subtracting this fraction from both squared norms covers that and float32's error.
SLACK = 1e-3


@dataclass(frozen=True)
class Projection:
    center: np.ndarray  # (d,)
    scale: float  # lengths are multiplied by it, to keep squares inside float32's range
    basis: np.ndarray  # (d, r), orthonormal

    def normalize(self, rows: np.ndarray) -> np.ndarray:
        centered = np.subtract(rows, self.center, dtype=np.float32)
        centered *= self.scale
        return centered

    def quantize(self, rows: np.ndarray, padded_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return int16 sketches (padded_count, r + 1), and terms (padded_count, 2) for `bound_distances`."""
        centered = self.normalize(rows)
        quantized = np.zeros((padded_count, self.basis.shape[1] // 2 * 2 + 2), np.int16)
        terms = np.zeros((padded_count, 2), np.float32)
        _quantize(centered @ self.basis, np.einsum("ij,ij->i", centered, centered), quantized, terms)
        return quantized, terms


def fit_projection(sample: np.ndarray, pool_size: int, view_count: int) -> Projection:
    """Fit the projection with the lowest estimated search time, on a random `sample` of the pool's rows."""
    sample = sample.astype(np.float32)
    center = sample.mean(axis=0, dtype=np.float64).astype(np.float32)
    max_deviation = float(np.abs(sample[:256] - center).max())
    normalizer = Projection(
        center, 1 / max_deviation if max_deviation > 1e-30 else 1.0, np.empty((len(center), 0), np.float32)
    )
    centered = normalizer.normalize(sample)
    # Fitting more components than this would cost a small pool more than it saves.
    max_rank = min(len(center), len(sample), MAX_WIDTH - 1, max(127, view_count * pool_size // 64))
    validation_count = len(sample) // 16 if len(sample) >= 1024 else 0
    basis = _compute_principal_axes(centered[validation_count:], max_rank)
    if validation_count:
        basis = basis[:, : _select_rank(centered[:validation_count], centered[validation_count:], basis, pool_size)]
    return Projection(center, normalizer.scale, np.ascontiguousarray(basis, np.float32))


def _compute_principal_axes(centered: np.ndarray, max_rank: int) -> np.ndarray:
    """Approximate the leading principal axes.

    Any orthonormal axes give a valid bound, so one step of subspace iteration is enough.
    """
    if centered.shape[1] <= MAX_WIDTH:
        return np.linalg.eigh((centered.T @ centered).astype(np.float64))[1][:, ::-1][:, :max_rank]
    initial = np.random.default_rng(0).standard_normal((len(centered), max_rank), np.float32)
    subspace = np.linalg.qr((centered.T @ (centered @ (centered.T @ initial))).astype(np.float64))[0]
    return subspace @ _compute_principal_axes(centered @ subspace.astype(np.float32), max_rank)


def _select_rank(queries: np.ndarray, items: np.ndarray, basis: np.ndarray, pool_size: int) -> int:
    """Select the rank that balances the bound's cost per pair against the fraction that needs an exact distance."""
    query_squares, item_squares = (np.einsum("ij,ij->i", rows, rows) for rows in (queries, items))
    squares = query_squares[:, None] + item_squares
    # Over a scan the cutoff averages near the pool's 80th neighbor, scaled here to the sample's size.
    cutoff_index = min(80 * len(items) // pool_size, len(items) - 1)
    cutoffs = np.partition(squares - 2 * queries @ items.T, cutoff_index, axis=1)[:, cutoff_index, None]
    query_coordinates, item_coordinates = (rows @ basis.astype(np.float32) for rows in (queries, items))
    costs = {}
    for rank in {min(width - 1, basis.shape[1]) for width in (32, 48, 64, 96, 128, 192, 256, 384, MAX_WIDTH)}:
        query_residuals, item_residuals = (
            np.sqrt(np.maximum(total - (coordinates[:, :rank] ** 2).sum(axis=1), 0))
            for total, coordinates in ((query_squares, query_coordinates), (item_squares, item_coordinates))
        )
        dots = query_coordinates[:, :rank] @ item_coordinates[:, :rank].T + np.outer(query_residuals, item_residuals)
        pass_rate = np.mean(squares - 2 * dots <= cutoffs)
        costs[rank] = rank / 32 + pass_rate * (100 + len(basis) / 2)  # CPU cycles per pair
    return min(costs, key=costs.__getitem__)


@jit_kernel(fastmath={"reassoc", "contract"}, error_model="numpy")
def _quantize(coordinates: np.ndarray, squares: np.ndarray, quantized: np.ndarray, terms: np.ndarray) -> None:
    rank = coordinates.shape[1]
    for row in range(len(coordinates)):
        projected_square = 0.0
        for axis in range(rank):
            projected_square += np.float64(coordinates[row, axis]) ** 2
        residual = np.sqrt(max(squares[row] - projected_square, 0.0) + _RESIDUAL_SLACK * squares[row])
        step = np.sqrt(projected_square + residual**2) / _QUANTIZED_NORM
        if not 1e-20 < step < 1e12:
            terms[row, 0] = np.nan  # outside float32's range: such a row passes every filter
            continue
        for axis in range(rank):
            quantized[row, axis] = np.int32(np.rint(coordinates[row, axis] * np.float32(1 / step)))
        quantized[row, rank] = np.int32(np.rint(residual / step))
        terms[row, 0], terms[row, 1] = (1 - SLACK) * squares[row], np.sqrt(2.0) * step
