"""Mapping of high-bit-depth intensities, such as Hounsfield units, to a range in which their contrast survives."""

import numpy as np

_SEGMENT_COUNT = 256
_MAX_QUANTILE_VALUES = 2**16
_MAX_GAP_RATIO = 2.0  # the widest segment of the tone curve, relative to the mean segment
_MIN_FULL_RANGE_SPAN = 2**13  # a 16-bit image that occupies this many levels keeps 32 of them in its high byte


def fit_tone_curve(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fit a monotonic curve that has slope 1 where `values` are dense, and compresses the ranges that few occupy.

    This is plateau histogram equalization: the gaps between evenly spaced quantiles are capped. It removes the range
    between air and tissue, and outliers such as metal or a scanner's padding value, but keeps a linear gradient linear.

    Returns:
        The input and output levels of the curve, for `np.interp`. Output levels start at 0.
    """
    ordered = np.sort(values.ravel()[:: values.size // _MAX_QUANTILE_VALUES | 1]).astype(np.float64)
    quantiles = ordered[np.linspace(0, len(ordered) - 1, _SEGMENT_COUNT + 1).round().astype(int)]
    quantiles[[0, -1]] = values.min(), values.max()
    span = (quantiles[-2] - quantiles[1]) or (quantiles[-1] - quantiles[0])
    # With few distinct levels most gaps are 0, and the others are steps of the quantization, not empty ranges.
    gaps = np.diff(quantiles)
    max_gap = _MAX_GAP_RATIO * max(span / _SEGMENT_COUNT, np.median(gaps[gaps > 0]) if span else 0)
    return quantiles, np.concatenate([[0], np.minimum(gaps, max_gap).cumsum()])


def reduce_bit_depth(pixels: np.ndarray) -> np.ndarray:
    """Convert one image of finite values to uint8. The result depends on its values alone, not on their dtype."""
    low, high = float(pixels.min()), float(pixels.max())
    is_unsigned = low >= 0 and high < 2**16
    if is_unsigned and np.array_equal(integers := pixels.astype(np.uint16), pixels):
        if high <= 255:
            return integers.astype(np.uint8) * np.uint8(255 if high <= 1 else 1)
        if not (integers % 257).any() or not (integers % 256).any():  # an 8-bit image that was widened
            return (integers >> 8).astype(np.uint8)
    input_levels, output_levels = fit_tone_curve(pixels)
    if low == high or (is_unsigned and output_levels[-1] >= _MIN_FULL_RANGE_SPAN):
        return (pixels / 256).clip(0, 255).astype(np.uint8)
    return np.rint(np.interp(pixels, input_levels, output_levels * (255 / output_levels[-1]))).astype(np.uint8)
