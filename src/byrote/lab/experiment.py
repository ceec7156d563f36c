"""The base class of the sequence experiments."""

from abc import ABC, abstractmethod
from dataclasses import asdict
from pathlib import Path

from byrote.lab.curves import summarize_curves
from byrote.lab.results import LabResult, LabRun
from byrote.lab.settings import Settings
from byrote.runtime import process_group
from byrote.runtime.devices import get_default_device
from byrote.runtime.progress import Progress
from byrote.runtime.results import RunIdentity, check_seed


class Experiment(ABC):
    """An experiment that may cache its intermediate results in `directory`."""

    name: str
    axis: str

    def __init__(self, settings: Settings, seed: int) -> None:
        process_group.require_single_process("The lab")
        self.settings, self.device = settings, get_default_device()
        self.identity = RunIdentity(
            command="lab", seed=check_seed(seed), settings={"experiment": self.name, **asdict(settings)}
        )

    @abstractmethod
    def estimate_seconds(self, directory: Path) -> float: ...

    @abstractmethod
    def run(self, directory: Path | None, progress: Progress) -> LabResult: ...

    def compute_checkpoint_bytes(self) -> int:
        return 0

    def build_result(self, runs: list[LabRun]) -> LabResult:
        summary = summarize_curves([run.points for run in runs])
        return LabResult(**vars(self.identity), **vars(summary), experiment=self.name, axis=self.axis, runs=runs)
