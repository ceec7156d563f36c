"""The poster's comparison of mitigations: copy rate against fidelity, over a range of strengths."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from byrote.diffusion import Condition
from byrote.diffusion.generation import decode_latents, generate_latents
from byrote.geometry.detectors import DEFAULT_DETECTOR, Magnitude
from byrote.geometry.field import SharedProbeCache
from byrote.geometry.scoring import score_prompts
from byrote.lab.results import MitigationComparison, Outcome
from byrote.lab.testbed.catalog import NAME_WORDS
from byrote.lab.testbed.evaluation import MitigationEvaluator
from byrote.runtime.cache import Arrays, ChunkCache, concatenate_chunks
from byrote.runtime.hashes import hash_bytes
from byrote.runtime.progress import Progress
from byrote.tasks.mitigate.optimizer import MitigationOptimizer
from byrote.tasks.mitigate.soft_prompts import OptimizerConfig, SoftPrompts, compute_score_gradient

_SAMPLE_INDICES = range(1_000, 1_004)  # sample indices that no verification of a mitigation uses
_STRENGTHS, _OPTIMIZER_STEPS = (0.35, 0.55, 0.8, 1.2), 3
MitigationMethod = Callable[[list[str]], Condition]


def run_wen_mitigation(probes: SharedProbeCache, condition: Condition, steps: int) -> Condition:
    """Run Wen et al.'s mitigation: AdamW at learning rate 0.05 on the first step's magnitude, start token frozen."""
    embeddings = {name: value.clone() for name, value in condition.items()}
    optimizer = torch.optim.AdamW(embeddings.values(), 0.05, weight_decay=0)
    for _ in range(steps):
        for name, gradient in compute_score_gradient(probes, Magnitude(), embeddings).items():
            embeddings[name].grad = gradient
        optimizer.step()
    return embeddings


@dataclass(frozen=True)
class MitigationExperiment:
    optimizer: MitigationOptimizer
    evaluator: MitigationEvaluator
    cache: ChunkCache
    progress: Progress

    def run(
        self, memorized: list[str], benign: list[str], n_curves: int, detectors: dict[str, Any]
    ) -> MitigationComparison:
        """Evaluate all mitigations. The strength curves use the first `n_curves` memorized prompts."""
        unverified_optimizer = replace(self.optimizer, samples=0)
        curves: dict[str, list[Outcome]] = {}
        for name, strength, method, guidance in self._list_methods(detectors):
            label = f"{name} at {strength:g}"
            metrics = self._evaluate_cached(
                label, memorized[:n_curves], partial(self._evaluate_method, method, guidance), detectors.get(name)
            )
            curves.setdefault(name, []).append(_summarize_metrics(metrics, strength))
        default = self._evaluate_cached(
            "the default", memorized, partial(self._evaluate_optimizer, self.optimizer), self.optimizer.threshold
        )
        evaluate_unmitigated = partial(self._evaluate_method, self._encode_prompts, None)
        is_verified = default["verified"]
        return MitigationComparison(
            classifier_accuracy=self.evaluator.accuracy,
            real_lifelike=self.evaluator.real_precision,
            benign=_summarize_metrics(self._evaluate_cached("nothing", benign[: len(memorized)], evaluate_unmitigated)),
            memorized=_summarize_metrics(self._evaluate_cached("nothing", memorized, evaluate_unmitigated)),
            default=_summarize_metrics(default),
            unchecked=_summarize_metrics(
                self._evaluate_cached(
                    "no check",
                    memorized,
                    partial(self._evaluate_optimizer, unverified_optimizer),
                    unverified_optimizer.threshold,
                )
            ),
            verified=_summarize_metrics({name: values[is_verified] for name, values in default.items()})
            if is_verified.any()
            else None,
            curves=curves,
        )

    def _list_methods(self, detectors: dict[str, Any]) -> Iterator[tuple[str, float, MitigationMethod, float | None]]:
        """Yield the name, strength, method and guidance override of each point of the curves."""
        objectives = {name: (detector, OptimizerConfig.steering) for name, detector in detectors.items()}
        for name, (detector, steering) in (
            objectives | {f"{DEFAULT_DETECTOR}, unsteered": (detectors[DEFAULT_DETECTOR], 0.0)}
        ).items():
            yield from (
                (name, strength, partial(self._optimize_embeddings, detector, strength, steering), None)
                for strength in _STRENGTHS
            )
        for steps in (2, 3, 4, 5, 7, 10):
            yield "Wen et al.", steps, partial(self._apply_wen_mitigation, steps), None
        yield from (("lower guidance", scale, self._encode_prompts, scale) for scale in (2.0, 1.5, 1.0))
        yield from (("random tokens", count, partial(self._add_random_tokens, count), None) for count in (1, 2, 4, 6))
        yield from (
            ("embedding noise", scale, partial(self._add_embedding_noise, scale), None)
            for scale in (0.5, 0.8, 1.1, 1.5)
        )

    def _encode_prompts(self, prompts: list[str]) -> Condition:
        return self.optimizer.probes.denoiser.encode_text(prompts)[0]

    def _make_prompt_rng(self, prompt: str) -> np.random.Generator:
        return np.random.default_rng([self.optimizer.probes.seed, int(hash_bytes(prompt.encode()), 16)])

    def _optimize_embeddings(self, detector: Any, strength: float, steering: float, prompts: list[str]) -> Condition:
        config = OptimizerConfig(strength, strength / 3, strength / 6, steering=steering)
        soft_prompts = SoftPrompts(self.optimizer.probes, detector, prompts, config)
        for _ in range(_OPTIMIZER_STEPS):
            soft_prompts.step(list(range(len(prompts))))
        return soft_prompts.condition

    def _apply_wen_mitigation(self, steps: int, prompts: list[str]) -> Condition:
        return run_wen_mitigation(self.optimizer.probes, self._encode_prompts(prompts), steps)

    def _add_random_tokens(self, count: int, prompts: list[str]) -> Condition:
        """Insert random tokens, after Somepalli et al. (2023). They are name words, which specify no trait."""

        def insert_tokens(prompt: str) -> str:
            words = prompt.split()
            rng = self._make_prompt_rng(prompt)
            for word in rng.choice(NAME_WORDS, count):
                words.insert(rng.integers(len(words) + 1), word)
            return " ".join(words)

        return self._encode_prompts(list(map(insert_tokens, prompts)))

    def _add_embedding_noise(self, relative_std: float, prompts: list[str]) -> Condition:
        ((name, states),) = self._encode_prompts(prompts).items()
        noise = np.stack([self._make_prompt_rng(prompt).standard_normal(states.shape[1:]) for prompt in prompts])
        return {name: states + relative_std * states.std((1, 2), keepdim=True) * torch.from_numpy(noise).to(states)}

    def _evaluate_method(self, method: MitigationMethod, guidance: float | None, prompts: list[str]) -> Arrays:
        model = self.optimizer.probes.denoiser
        serving = self.optimizer.serving.with_overrides(None, guidance)
        return self.evaluator(
            prompts, decode_latents(model, generate_latents(model, method(prompts), _SAMPLE_INDICES, 0, serving))
        )

    def _evaluate_optimizer(self, optimizer: MitigationOptimizer, prompts: list[str]) -> Arrays:
        """Evaluate `prompts` as `byrote.mitigate` would serve them: optimized only if flagged."""
        condition = self._encode_prompts(prompts)
        scores = score_prompts(optimizer.probes, optimizer.detector, prompts)["score"]
        rows = np.flatnonzero(scores > optimizer.threshold).tolist()
        verified = np.zeros(len(prompts), bool)
        if rows:
            optimized = optimizer([prompts[row] for row in rows])
            verified[rows] = [status == "verified" for status, _ in optimized.verdicts]
            for name, value in optimized.soft_prompts.condition.items():
                condition[name][rows] = value.to(condition[name])
        return self._evaluate_method(lambda _: condition, None, prompts) | {"verified": verified}

    def _evaluate_cached(
        self, name: str, prompts: list[str], evaluate: Callable[[list[str]], Arrays], key: Any = None
    ) -> Arrays:
        cache = self.cache.open_subcache(name, repr(key))
        return concatenate_chunks(cache.map_texts(prompts, 32, evaluate, f"Mitigating by {name}", self.progress))


def _summarize_metrics(metrics: Arrays, strength: float | None = None) -> Outcome:
    """Average the metrics. Standard errors are over prompts, since the samples of a prompt are not independent."""
    copied, fidelity, precision = (metrics[name].mean(1) for name in ("copied", "fidelity", "lifelike"))
    copy_error, fidelity_error = (float(values.std() / len(values) ** 0.5) for values in (copied, fidelity))
    means = (float(values.mean()) for values in (copied, fidelity, precision))
    return Outcome(len(copied), strength, copy_error, fidelity_error, *means)
