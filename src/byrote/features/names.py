"""The names of the feature spaces. The command line imports them, so this module must not import NumPy."""

from typing import Literal, get_args

SpaceName = Literal["auto", "symbols", "pixels", "vectors", "dinov2"]
SPACE_NAMES = get_args(SpaceName)
