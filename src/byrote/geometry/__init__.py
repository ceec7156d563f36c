"""Detectors of memorized prompts, after "Tracking Memorization Geometry" (Brokman et al.), and their calibration."""

from typing import TYPE_CHECKING

from byrote.runtime.lazy import make_lazy_exports

if TYPE_CHECKING:
    from byrote.geometry.calibration import Calibration as Calibration
    from byrote.geometry.curvature import Curvature as Curvature
    from byrote.geometry.curvature import Estimate as Estimate
    from byrote.geometry.detectors import Anisotropy as Anisotropy
    from byrote.geometry.detectors import Hybrid as Hybrid
    from byrote.geometry.detectors import Magnitude as Magnitude
    from byrote.geometry.detectors import Rigidity as Rigidity
    from byrote.geometry.detectors import Rollout as Rollout
    from byrote.geometry.detectors import Sharpness as Sharpness
    from byrote.geometry.field import Field as Field
    from byrote.geometry.field import SharedProbeCache as SharedProbeCache

_EXPORT_MODULES = {
    "Anisotropy": "detectors",
    "Calibration": "calibration",
    "Curvature": "curvature",
    "Estimate": "curvature",
    "Field": "field",
    "Hybrid": "detectors",
    "Magnitude": "detectors",
    "Rigidity": "detectors",
    "Rollout": "detectors",
    "SharedProbeCache": "field",
    "Sharpness": "detectors",
}
__all__ = list(_EXPORT_MODULES)
__getattr__, __dir__ = make_lazy_exports(__name__, _EXPORT_MODULES)
