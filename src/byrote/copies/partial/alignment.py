"""Geometric verification: refine an affine alignment of two canvases, and measure the area in which they agree.

Both images are whitened (high-pass filtered and divided by the local contrast), so that brightness, color and strong
edges do not decide. A window counts in proportion to its two-dimensional texture, so flat areas and straight borders
are no evidence. Transforms map the query's canvas to the item's.
"""

import math
from typing import NamedTuple

import numpy as np

from byrote.features.canvases import reduce_image, warp_image
from byrote.runtime.jit import jit_kernel

_MAX_GRID_SIZE, _MIN_GRID_SIZE = 64, 12
_RADIUS = 2  # of the whitening filter and of the correlation window, in grid cells
_NOISE_LEVEL = 0.5  # gray levels; whitening does not amplify a lower contrast
_MIN_CORRELATION, _FULL_CORRELATION = 0.65, 0.85
_FULL_ISOTROPY = 0.3  # 0 is a straight edge, and 1 is texture without a direction
_MIN_TEXTURED_FRACTION = 0.2  # an image with less texture is scored as if it had this much
_CHANCE_CELL_COUNT = 140  # unrelated images can be aligned to agree in about this many grid cells
_MIN_REFINED_FRACTION = 0.08  # the slowest stage does not rescue a lower agreement
_MAX_AREA_RATIO, _MAX_ASPECT_RATIO = 20.0, 2.5
_IDENTITY = np.eye(3)  # kernels take it as an argument: a global is read-only, and would compile their callees twice


class CanvasPair(NamedTuple):
    query: np.ndarray  # float32
    item: np.ndarray
    resolutions: tuple[float, ...]  # the true sizes of the two in pixels


def compute_area_ratio(transform: np.ndarray) -> float:
    return float(abs(transform[0, 0] * transform[1, 1] - transform[0, 1] * transform[1, 0]))


def align_coarsely(pair: CanvasPair, transform: np.ndarray, is_exact: bool) -> tuple[float, np.ndarray]:
    """Cheaply refine `transform`, unless it `is_exact`, and estimate what `align_finely` would return."""
    frame, other, to_other, size, is_reversed = _orient_pair(pair, transform)
    if not is_exact:
        to_other = _refine(frame, other, _IDENTITY, to_other, min(size, 16), 6)
    fraction = _measure_agreement(frame, other, _IDENTITY, to_other, min(size, 32))[0]
    return _subtract_chance(fraction, size), np.linalg.inv(to_other) if is_reversed else to_other


def align_finely(pair: CanvasPair, transform: np.ndarray) -> tuple[float, np.ndarray]:
    """Refine `transform`, and return the agreement in excess of chance, at most 1, with the refined transform."""
    frame, other, best, size, is_reversed = _orient_pair(pair, transform)
    best_fraction = _measure_agreement(frame, other, _IDENTITY, best, size)[0]
    for level, step_count in [(min(size, 32), 6), *[(size, 3)] * (size > 32)]:
        if best_fraction < 0.98 and (level <= 32 or best_fraction >= _MIN_REFINED_FRACTION):
            refined = _refine(frame, other, _IDENTITY, best, level, step_count)
            if (fraction := _measure_agreement(frame, other, _IDENTITY, refined, size)[0]) >= best_fraction:
                best, best_fraction = refined, fraction
    return _subtract_chance(best_fraction, size), np.linalg.inv(best) if is_reversed else best


def map_agreement(pair: CanvasPair, transform: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
    """Return the agreeing fraction of the frame, its map, and the transform from the frame to the query's canvas."""
    frame, other, to_other, size, is_reversed = _orient_pair(pair, transform)
    fraction, agreement = _measure_agreement(frame, other, _IDENTITY, to_other, size)
    return fraction, agreement, to_other if is_reversed else _IDENTITY


def _orient_pair(pair: CanvasPair, transform: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, int, bool]:
    """Take the canvas that the other one contains as the frame, with a grid that both images can resolve."""
    is_reversed = compute_area_ratio(transform) > 1
    frame, other = (pair.item, pair.query) if is_reversed else (pair.query, pair.item)
    frame_resolution, other_resolution = pair.resolutions[:: -1 if is_reversed else 1]
    to_other = np.linalg.inv(transform) if is_reversed else transform
    size = min(_MAX_GRID_SIZE, frame_resolution, other_resolution * math.sqrt(compute_area_ratio(to_other)))
    return frame, other, to_other, max(round(size), _MIN_GRID_SIZE), is_reversed


def _subtract_chance(fraction: float, size: int) -> float:
    chance = _CHANCE_CELL_COUNT / size**2
    return (fraction - chance) / max(1 - chance, 0.25)


@jit_kernel()
def is_plausible(transform: np.ndarray) -> bool:
    xx, xy, yx, yy = transform[0, 0], transform[0, 1], transform[1, 0], transform[1, 1]
    area_ratio = abs(xx * yy - xy * yx)
    max_norm = (_MAX_ASPECT_RATIO + 1 / _MAX_ASPECT_RATIO) * area_ratio
    return 1 / _MAX_AREA_RATIO < area_ratio < _MAX_AREA_RATIO and xx * xx + xy * xy + yx * yx + yy * yy < max_norm


@jit_kernel(fastmath=True)
def _blur(image: np.ndarray, radius: int) -> np.ndarray:
    """Apply a box filter. Both passes run over the flat array, which vectorizes even for a small image."""
    size, width = len(image), len(image) + 2 * radius
    padded = np.empty(width * width + 2 * radius, np.float32)
    for y in range(width):
        source, line = image[min(max(y - radius, 0), size - 1)], padded[y * width :]
        for x in range(radius):
            line[x], line[radius + size + x] = source[0], source[size - 1]
        line = line[radius:]
        for x in range(size):
            line[x] = source[x]
    columns, sums = np.zeros(size * width + 2 * radius, np.float32), np.zeros(size * width, np.float32)
    for shift in range(2 * radius + 1):
        shifted = padded[shift * width :]
        for index in range(len(sums)):
            columns[index] += shifted[index]
    for shift in range(2 * radius + 1):
        shifted = columns[shift:]
        for index in range(len(sums)):
            sums[index] += shifted[index]
    blurred, weight = np.empty((size, size), np.float32), np.float32(1 / (2 * radius + 1) ** 2)
    for y in range(size):
        source, line = sums[y * width :], blurred[y]
        for x in range(size):
            line[x] = weight * source[x]
    return blurred


@jit_kernel(fastmath=True)
def _blur_product(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    product = np.empty(first.shape, np.float32)
    for y in range(len(first)):
        for x in range(len(first)):
            product[y, x] = first[y, x] * second[y, x]
    return _blur(product, np.int64(_RADIUS))


@jit_kernel(fastmath=True, error_model="numpy")
def sample_whitened(image: np.ndarray, transform: np.ndarray, size: int, noise_level: float) -> np.ndarray:
    """Warp `image`, and whiten the result."""
    detail = warp_image(image, transform, size)
    smooth, mean = _blur(detail, np.int64(1)), _blur(detail, np.int64(_RADIUS))
    for y in range(size):
        for x in range(size):
            detail[y, x] = np.float32(0.5) * (detail[y, x] + smooth[y, x]) - mean[y, x]
    variance, noise_variance = _blur_product(detail, detail), np.float32(noise_level * noise_level)
    for y in range(size):
        for x in range(size):
            detail[y, x] /= np.sqrt(variance[y, x] + noise_variance)
    return detail


@jit_kernel(fastmath=True)
def _is_inside(transform: np.ndarray, x: float, y: float) -> bool:
    mapped_x = transform[0, 0] * x + transform[0, 1] * y + transform[0, 2]
    mapped_y = transform[1, 0] * x + transform[1, 1] * y + transform[1, 2]
    return max(abs(mapped_x - 0.5), abs(mapped_y - 0.5)) <= 0.5


@jit_kernel(fastmath=True, error_model="numpy")
def _solve_least_squares(columns: np.ndarray) -> np.ndarray:
    """Regress row 6 of `columns` on the others, with a slight ridge. `numpy.linalg` would take seconds to compile."""
    system = np.empty((6, 7))
    for row in range(6):
        for column in range(7):
            total = np.float32(0.01 * (row == column))
            for index in range(columns.shape[1]):
                total += columns[row, index] * columns[column, index]
            system[row, column] = total
    for pivot in range(6):
        for row in range(6):
            factor = system[row, pivot] / system[pivot, pivot] * (row != pivot)
            for column in range(7):
                system[row, column] -= factor * system[pivot, column]
    solution = np.empty(6)
    for row in range(6):
        solution[row] = system[row, 6] / system[row, row]
    return solution


@jit_kernel(fastmath=True, error_model="numpy")
def _refine(
    frame: np.ndarray, other: np.ndarray, identity: np.ndarray, transform: np.ndarray, size: int, step_count: int
) -> np.ndarray:
    """Take Gauss-Newton steps, weighted against the windows that disagree, and return the best transform seen."""
    other = reduce_image(other, transform, size)
    target = _blur(sample_whitened(frame, identity, size, 2 * _NOISE_LEVEL), np.int64(1))
    best_transform, best_weight = transform, -1.0
    residual, columns = np.empty((size, size), np.float32), np.zeros((7, size * size), np.float32)
    for _ in range(step_count):
        warped = _blur(sample_whitened(other, transform, size, 2 * _NOISE_LEVEL), np.int64(1))
        for y in range(size):
            for x in range(size):
                residual[y, x], warped[y, x] = target[y, x] - warped[y, x], target[y, x] + warped[y, x]
        errors, total_weight = _blur_product(residual, residual), 0.0
        for y in range(1, size - 1):
            for x in range(1, size - 1):
                u, v, index = (x + 0.5) / size - 0.5, (y + 0.5) / size - 0.5, y * size + x
                root_weight = _is_inside(transform, u + 0.5, v + 0.5) / (1 + 10 * errors[y, x])
                total_weight += root_weight * root_weight
                dx = root_weight * (warped[y, x + 1] - warped[y, x - 1]) / 4
                dy = root_weight * (warped[y + 1, x] - warped[y - 1, x]) / 4
                columns[0, index], columns[1, index], columns[2, index] = dx * u, dx * v, dx
                columns[3, index], columns[4, index], columns[5, index] = dy * u, dy * v, dy
                columns[6, index] = root_weight * residual[y, x]
        if total_weight > best_weight:
            best_transform, best_weight = transform, total_weight
        step, previous, largest_step = _solve_least_squares(columns), transform, 0.0
        transform = previous.copy()
        for axis in range(2):
            along_x, along_y, shift = step[3 * axis], step[3 * axis + 1], step[3 * axis + 2]
            largest_step = max(largest_step, abs(along_x), abs(along_y), abs(shift))
            for row in range(2):
                transform[row, 0] += previous[row, axis] * along_x / size
                transform[row, 1] += previous[row, axis] * along_y / size
                transform[row, 2] += previous[row, axis] * (shift - (along_x + along_y) / 2) / size
        if largest_step < 0.05 or not is_plausible(transform):
            break
    return best_transform


@jit_kernel(fastmath=True, error_model="numpy")
def _measure_agreement(
    frame: np.ndarray, other: np.ndarray, identity: np.ndarray, transform: np.ndarray, size: int
) -> tuple[float, np.ndarray]:
    """Return the fraction of the frame's texture that agrees, and the agreement (size, size) of each window."""
    first = sample_whitened(frame, identity, size, _NOISE_LEVEL)
    second = sample_whitened(other, transform, size, _NOISE_LEVEL)
    first_energy, second_energy = _blur_product(first, first), _blur_product(second, second)
    dx, dy = np.zeros((size, size), np.float32), np.zeros((size, size), np.float32)
    for y in range(size):
        for x in range(1, size - 1):
            dx[y, x], dy[x, y] = first[y, x + 1] - first[y, x - 1], first[x + 1, y] - first[x - 1, y]
    xx, yy, xy = _blur_product(dx, dx), _blur_product(dy, dy), _blur_product(dx, dy)
    agreement, agreeing_weight, total_weight = _blur_product(first, second), 0.0, 0.0
    for y in range(size):
        for x in range(size):
            is_inside = _is_inside(transform, (x + 0.5) / size, (y + 0.5) / size)
            isotropy = 1 - np.sqrt((xx[y, x] - yy[y, x]) ** 2 + 4 * xy[y, x] ** 2) / (xx[y, x] + yy[y, x] + 1e-6)
            weight = min(2 * max(first_energy[y, x], second_energy[y, x] * is_inside), 1.0)
            weight *= min(isotropy / _FULL_ISOTROPY, 1.0)
            correlation = agreement[y, x] / np.sqrt(first_energy[y, x] * second_energy[y, x] + 1e-6)
            ramp = (correlation - _MIN_CORRELATION) / (_FULL_CORRELATION - _MIN_CORRELATION)
            agreement[y, x] = is_inside * min(max(ramp, 0.0), 1.0)
            total_weight += weight
            agreeing_weight += weight * agreement[y, x]
    return agreeing_weight / max(total_weight, _MIN_TEXTURED_FRACTION * size * size), agreement
