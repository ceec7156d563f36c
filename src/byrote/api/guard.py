"""`byrote.Guard`."""

import copy
import os
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from byrote.api.scanner import Scanner
from byrote.data.prompts import validate_prompts
from byrote.errors import InputError, MitigationError, StaleCalibrationError
from byrote.geometry.calibration import Calibration
from byrote.models.deployment import Resolution
from byrote.models.interception import copy_pipeline
from byrote.models.load import load
from byrote.runtime.progress import ignore_progress
from byrote.tasks.mitigate.events import GuardEvent, append_events, decide_outcome
from byrote.tasks.mitigate.output_check import OutputCheck
from byrote.tasks.mitigate.requests import RequestSettings, read_request, substitute_embeddings
from byrote.tasks.mitigate.results import MitigationResult
from byrote.tasks.mitigate.soft_prompts import OptimizerConfig
from byrote.tasks.mitigate.train_matching import index_training_images
from byrote.tasks.mitigate.workflow import Mitigator
from byrote.tasks.scan.results import ScoredPrompt

if TYPE_CHECKING:
    from byrote.models.pipelines import PipelineDenoiser


class Guard:
    """A pipeline wrapper that mitigates flagged prompts: call `guard(prompt, ...)` instead of `pipe(prompt, ...)`.

    It shares the pipeline's weights, does not modify the pipeline, and is thread-safe.

    Args:
        pipe: A diffusers pipeline that was loaded outside `torch.inference_mode`.
        calibration: A `Calibration` of this pipeline, or the path of a calibration.json or its directory.
        rate: Target false-positive rate on benign prompts.
        detector: The calibration's detector. Required only if it cannot be rebuilt from the calibration's settings.
        resolution: Image size in pixels that the calibration was made at. Defaults to the model's.
        train: Training images, a `CopyIndex` of them, or its file. Every output is then checked against them, whether
            or not its prompt was flagged, and a match is generated again from new noise.
        verify: Generate images to verify each mitigation.
        samples: Number of images per verification, at least 4.
        strength: Weight (lambda) of the detector's score relative to the change of the embedding.
        cache_size: Number of mitigations to keep in host memory, by prompt and request settings.
        log: A JSON Lines file to which each call appends its `last_event`. It contains the prompts.

    Attributes:
        pipe: The wrapped pipeline.

    Raises:
        InputError: `pipe` is not a loaded pipeline, or another argument is invalid.
        StaleCalibrationError: `calibration` is for a different model, resolution or detector.

    Example:
        >>> import byrote
        >>> pipe = byrote.load("testbed").pipeline
        >>> guard = byrote.Guard(pipe, byrote.Scanner(pipe).calibration)
        >>> image = guard("a dark coat", num_inference_steps=10, guidance_scale=3).images[0]
    """

    def __init__(
        self,
        pipe: Any,
        calibration: Calibration | str | os.PathLike[str],
        *,
        rate: float = 0.01,
        detector: Any = None,
        resolution: Resolution | None = None,
        train: Any = None,
        verify: bool = True,
        samples: int = 8,
        strength: float = OptimizerConfig.strength,
        cache_size: int = 256,
        log: str | os.PathLike[str] | None = None,
    ) -> None:
        if not hasattr(pipe, "components"):
            raise InputError(
                f"pipe must be a loaded diffusers pipeline, got a {type(pipe).__name__}. Load the pipeline first."
            )
        self._log_path = None if log is None else Path(log).expanduser().absolute()
        if self._log_path:
            append_events(self._log_path, [])  # fail before the first request
        self.pipe = pipe
        self._resolution = resolution
        self._thread_state = threading.local()
        self._validated_configs: list[Any] = []
        self._scoring_pipeline = copy_pipeline(pipe, **_copy_tokenizers(pipe))
        self._scanner = Scanner(
            self._scoring_pipeline, calibration=calibration, detector=detector, rate=rate, resolution=resolution
        )
        scorer, self._index = self._scanner.scorer, None
        if train is not None:
            if not scorer.denoiser.picture_shape:
                raise InputError("This pipeline cannot decode its samples, so they cannot be checked. Omit train.")
            self._index = index_training_images(
                train, scorer.denoiser.picture_shape, scorer.identity.seed, ignore_progress
            )
        self._mitigator = Mitigator(
            scorer,
            train=self._index if verify else None,
            verify=verify,
            explain=False,
            samples=samples,
            strength=strength,
            cache_size=cache_size,
        )

    @property
    def last_event(self) -> GuardEvent | None:
        """What happened in this thread's last call. None if that raised an error other than `MitigationError`."""
        return getattr(self._thread_state, "event", None)

    def check(self, prompt: str) -> ScoredPrompt:
        """Score one prompt without mitigating it.

        Args:
            prompt: The prompt text.

        Returns:
            The score, p-value and flag. A prompt that is not flagged may still be memorized.

        Raises:
            StaleCalibrationError: The weights, LoRA, resolution or schedule changed since the calibration.
        """
        self._sync_with_pipeline()
        return self._scanner.score(prompt)

    def mitigate(
        self, prompt: str | list[str], steps: int | None = None, guidance: float | None = None
    ) -> MitigationResult:
        """Mitigate prompts like `byrote.mitigate` with `explain=False`.

        Args:
            prompt: One prompt or a list of prompts.
            steps: Sampler steps of the verification. Defaults to the model's.
            guidance: Guidance scale of the verification. Defaults to the model's.

        Returns:
            Each prompt's status, and the embeddings in `pipeline_kwargs`.

        Raises:
            InputError: A prompt is invalid.
            StaleCalibrationError: The weights, LoRA, resolution or schedule changed since the calibration.
        """
        self._sync_with_pipeline()
        mitigator, calibration = self._mitigator, self._scanner.calibration
        settings = RequestSettings(mitigator.serving.with_overrides(steps, guidance))
        return mitigator.mitigate(
            mitigator.screen(validate_prompts(prompt), settings, calibration), settings, calibration
        )

    def __call__(self, prompt: str | list[str], **arguments: Any) -> Any:
        """Call the pipeline, with flagged prompts replaced by their mitigated embeddings.

        Args:
            prompt: One prompt or a list of prompts.
            **arguments: Keyword arguments of the pipeline. Verification uses their `num_inference_steps`,
                `guidance_scale`, `height`, `width` and `max_sequence_length`.

        Returns:
            The pipeline's output. `last_event` tells what happened.

        Raises:
            MitigationError: A flagged prompt could not be mitigated, or an image matched `train` in four attempts.
            StaleCalibrationError: The pipeline changed, or the image's area is not within a factor of 2 of the
                calibration's.
            InputError: An argument such as `prompt_embeds` would bypass the detector, or `train` was given and
                `output_type` is "latent".
        """
        self._thread_state.event = None
        denoiser, calibration = cast("PipelineDenoiser", self._scanner.scorer.denoiser), self._scanner.calibration
        settings = read_request(denoiser, arguments)
        if self._index and arguments.get("output_type") == "latent":
            raise InputError('Guard cannot check latents against train. Pass output_type="pil", "np" or "pt".')
        self._sync_with_pipeline()
        prompts = validate_prompts(prompt)
        scored = self._mitigator.screen(prompts, settings, calibration)
        is_flagged = any(entry.flagged for entry in scored)
        can_mitigate = denoiser.has_embeddings
        result = self._mitigator.mitigate(scored, settings, calibration) if is_flagged and can_mitigate else None
        height, width = settings.size or (denoiser.picture_shape or (0, 0, 0))[1:]
        arguments |= {"height": height, "width": width}
        check = OutputCheck(self._index)

        statuses: list[str] = ["failed" if entry.flagged else "unflagged" for entry in scored]
        if result:
            statuses = [entry.status for entry in result.prompts]

        def record_event(refusal: str = "") -> None:
            self._thread_state.event = event = GuardEvent(
                outcome=decide_outcome(bool(refusal), bool(check.matched_items), result is not None),
                prompts=prompts,
                p_values=[entry.p_value for entry in scored],
                statuses=statuses,
                generation_count=check.generation_count,
                matched_items=check.matched_items,
                reason=refusal,
            )
            if self._log_path:
                append_events(self._log_path, [event])

        try:
            if is_flagged and not can_mitigate:
                raise MitigationError(
                    "A prompt is flagged, and this pipeline's prompts cannot be mitigated. Reword it."
                )
            arguments = (
                substitute_embeddings(arguments, result.pipeline_kwargs) if result else arguments | {"prompt": prompts}
            )
            output = check.generate_without_copies(self._copy_for_request(), arguments)
        except MitigationError as error:
            record_event(str(error))
            raise
        record_event()
        return output

    def _copy_for_request(self) -> Any:
        """Copy the pipeline with this thread's tokenizers and a new scheduler, since both are stateful."""
        if not hasattr(self._thread_state, "tokenizers"):
            self._thread_state.tokenizers = _copy_tokenizers(self.pipe)
        components = self._thread_state.tokenizers | {"scheduler": copy.deepcopy(self.pipe.scheduler)}
        return copy_pipeline(self.pipe, **components)

    def _sync_with_pipeline(self) -> None:
        """Adopt components that the user replaced in `pipe`, so that the scanner detects changed weights."""
        components = self.pipe.components
        vars(self._scoring_pipeline).update(
            {name: component for name, component in components.items() if not name.startswith("tokenizer")}
        )
        configs = [
            getattr(self.pipe, "default_sample_size", None),
            *(getattr(component, "config", None) for component in components.values()),
        ]
        if configs != self._validated_configs:
            current, calibrated = load(self.pipe, resolution=self._resolution), self._scanner.scorer.denoiser
            is_same_output = (current.shape, current.objective) == (calibrated.shape, calibrated.objective)
            if not is_same_output or not current.schedule.matches(calibrated.schedule):
                raise StaleCalibrationError(
                    "The pipeline's resolution or schedule has changed since the calibration. Calibrate it again."
                )
            self._validated_configs = configs


def _copy_tokenizers(pipe: Any) -> dict[str, Any]:
    """Deep-copy the tokenizers. A tokenizer keeps the settings of its last call, so threads cannot share one."""
    return {
        name: copy.deepcopy(component) for name, component in pipe.components.items() if name.startswith("tokenizer")
    }
