"""Detect whether a diffusion model memorized its training data."""

from typing import TYPE_CHECKING

from byrote.errors import InputError, MissingCapabilityError, MitigationError, StaleCalibrationError
from byrote.runtime.lazy import make_lazy_exports
from byrote.version import __version__

if TYPE_CHECKING:
    from byrote import diffusion as diffusion
    from byrote import geometry as geometry
    from byrote import lab as lab
    from byrote.api.audit import audit as audit
    from byrote.api.callback import MonitorCallback as MonitorCallback
    from byrote.api.dedup import dedup as dedup
    from byrote.api.demo import demo as demo
    from byrote.api.filter import filter as filter
    from byrote.api.generate import generate as generate
    from byrote.api.guard import Guard as Guard
    from byrote.api.mitigate import mitigate as mitigate
    from byrote.api.monitor import Monitor as Monitor
    from byrote.api.results import read_result as read_result
    from byrote.api.results import save_result as save_result
    from byrote.api.scan import scan as scan
    from byrote.api.scanner import Scanner as Scanner
    from byrote.api.split import split as split
    from byrote.api.sweep import sweep as sweep
    from byrote.api.track import track as track
    from byrote.copies.index import CopyIndex as CopyIndex
    from byrote.diffusion import Denoiser as Denoiser
    from byrote.models.load import load as load
    from byrote.models.testbed import Testbed as Testbed
    from byrote.runtime.process_group import all_processes as all_processes
    from byrote.tasks.audit.results import AuditResult as AuditResult
    from byrote.tasks.dedup.results import DedupResult as DedupResult
    from byrote.tasks.filter.results import FilterResult as FilterResult
    from byrote.tasks.generate.results import GenerateResult as GenerateResult
    from byrote.tasks.mitigate.results import MitigationResult as MitigationResult
    from byrote.tasks.scan.results import ScanResult as ScanResult
    from byrote.tasks.sweep.results import SweepResult as SweepResult
    from byrote.tasks.track.results import TrackResult as TrackResult

_EXPORT_MODULES = {
    "AuditResult": "tasks.audit.results",
    "CopyIndex": "copies.index",
    "DedupResult": "tasks.dedup.results",
    "Denoiser": "diffusion",
    "FilterResult": "tasks.filter.results",
    "GenerateResult": "tasks.generate.results",
    "Guard": "api.guard",
    "MitigationResult": "tasks.mitigate.results",
    "Monitor": "api.monitor",
    "ScanResult": "tasks.scan.results",
    "Scanner": "api.scanner",
    "SweepResult": "tasks.sweep.results",
    "Testbed": "models.testbed",
    "TrackResult": "tasks.track.results",
    "all_processes": "runtime.process_group",
    "audit": "api.audit",
    "dedup": "api.dedup",
    "demo": "api.demo",
    "diffusion": "diffusion",
    "filter": "api.filter",
    "generate": "api.generate",
    "geometry": "geometry",
    "lab": "lab",
    "load": "models.load",
    "mitigate": "api.mitigate",
    "read_result": "api.results",
    "save_result": "api.results",
    "scan": "api.scan",
    "split": "api.split",
    "sweep": "api.sweep",
    "track": "api.track",
}
__all__ = ["InputError", "MissingCapabilityError", "MitigationError", "StaleCalibrationError", "__version__"]
__all__ += list(_EXPORT_MODULES)
# MonitorCallback needs Lightning, which `from byrote import *` must not.
__getattr__, __dir__ = make_lazy_exports(__name__, _EXPORT_MODULES | {"MonitorCallback": "api.callback"})
