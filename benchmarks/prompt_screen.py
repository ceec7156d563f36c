"""Detectors, contaminated calibrations and confirmations on a testbed's test prompts.

python -m benchmarks.prompt_screen TESTBED [tune]. Settings are chosen on the other testbed's tuning prompts. `tune`
only fills the cache with this testbed's tuning scores, so that both can run in parallel.
"""

import sys
from dataclasses import asdict

import numpy as np
import pandas as pd

import byrote
from benchmarks.testbeds import BEHAVIORS, DIRECTORIES, load_testbed, open_cache
from byrote.geometry import Magnitude, Rigidity, Rollout, SharedProbeCache
from byrote.geometry.scoring import score_prompts
from byrote.lab.detector_grid import GRID, PUBLISHED
from byrote.lab.geometry_experiment import LabeledPrompts, compute_scores
from byrote.lab.testbed.copies import make_frame_mask
from byrote.runtime.progress import ignore_progress
from byrote.stats.roc import bootstrap_auc_difference, compute_auc
from byrote.tasks.scan.sampler import CONFIRMATION_SAMPLE_INDICES, PromptSampler

LEVELS = (1.0, 0.7, 0.5, 0.3, 0.1)
CANDIDATES = {
    name: [each for each in variants if {each.level, getattr(each, "low_level", 1.0)} <= {*LEVELS}]
    for name, variants in GRID.items()
}
# Wen et al. also measure the magnitude along a generation. This gives that rival the default's three steps.
CANDIDATES["magnitude along a generation"] = [each for each in CANDIDATES["rollout"] if not each.weight]


def score_part(name, part, detectors):
    model, testbed = load_testbed(name)
    table = testbed.prompts(part).sort_values("label", ascending=False, kind="stable")  # memorized first
    arguments = SharedProbeCache(model), open_cache(name), list(detectors), table.prompt.tolist(), "", ignore_progress
    return table, compute_scores(*arguments)


def tune_detectors(name):
    table, scores = score_part(name, "tuning", [each for variants in CANDIDATES.values() for each in variants])
    prompts = LabeledPrompts(*(table.prompt[table.label == label].tolist() for label in ("memorized", "benign")))
    return {
        family: max(variants, key=lambda detector: prompts.compute_rank_key(scores[detector]))
        for family, variants in CANDIDATES.items()
    }


def compare_detectors(name):
    (other,) = DIRECTORIES.keys() - {name}
    detectors = {"the default": Rollout(), "rigidity, untuned": Rigidity(), "magnitude at 0.3": Magnitude(0.3)}
    detectors |= {f"{family}, tuned on {other}": detector for family, detector in tune_detectors(other).items()}
    if name == "cifar10":  # only it has enough occasional prompts for a paired interval
        detectors |= {f"{family}, tuned on {name}": detector for family, detector in tune_detectors(name).items()}
    detectors |= {f"{family}, as published": detector for family, detector in PUBLISHED.items()}
    table, scores = score_part(name, "test", detectors.values())
    probes, is_benign = SharedProbeCache(load_testbed(name)[0]), (table.label == "benign").to_numpy()
    masks = {behavior: table.behavior == behavior for behavior in BEHAVIORS}
    masks["verbatim, one image"] = masks["verbatim"] & (table.kind == "duplicated")
    for label, detector in detectors.items():
        values, passes = scores[detector], score_prompts(probes, detector, ["a"])["forwards"][0]
        aucs = [
            f"{kind} {compute_auc(values[mask], values[is_benign]):.4f}" for kind, mask in masks.items() if mask.any()
        ]
        recall = np.mean(values[~is_benign] > np.quantile(values[is_benign], 0.99, method="higher"))
        pairs = [(scores[each][masks["occasional"]], scores[each][is_benign]) for each in (Rollout(), detector)]
        ratio = np.round(bootstrap_auc_difference(*pairs)[1] or np.nan, 2)
        print(
            f"{label} {[*asdict(detector).values()]}: {passes} passes",
            *aucs,
            f"TPR {recall:.1%}",
            f"error ratio {ratio}",
            sep="; ",
        )
    return table.assign(score=scores[Rollout()])


def contaminate_calibration(name, table):
    """Mix random memorized tuning prompts into the calibration prompts, and flag the test prompts."""
    model, testbed = load_testbed(name)
    benign, memorized = (
        testbed.prompts("calibration").prompt,
        testbed.prompts("tuning").query("label == 'memorized'").prompt,
    )
    for fraction in (0, 0.02, 0.05):
        mixed_in = memorized.sample(round(fraction / (1 - fraction) * len(benign)), random_state=0).tolist()
        calibration = byrote.Scanner(model, [*benign, *mixed_in]).calibration
        excluded_scores = [
            row.score for row in byrote.Scanner(model, calibration=calibration).stream(calibration.excluded)
        ]
        all_scores = np.sort([*calibration.scores, *excluded_scores])
        thresholds = calibration.compute_threshold(0.01), all_scores[-int(0.01 * (len(all_scores) + 1))]
        rates = [(table.score > threshold).groupby(table.label).mean().round(4).to_dict() for threshold in thresholds]
        print(
            f"{fraction:.0%} memorized: flagged {rates[0]}, without exclusion {rates[1]}; excluded "
            f"{len({*mixed_in} & {*calibration.excluded})} of {len(mixed_in)} and "
            f"{len({*benign} & {*calibration.excluded})} benign"
        )


def confirm_flagged(name, table):
    model = load_testbed(name)[0]
    flagged = (
        table[table.score > byrote.Scanner(model).calibration.compute_threshold(0.01)].groupby("behavior").head(60)
    )
    sampler = PromptSampler(model, model.serving, 0)
    images = sampler.generate_images(model.encode_text(flagged.prompt.tolist())[0], CONFIRMATION_SAMPLE_INDICES)
    repeats = list(map(sampler.find_repeats, images))
    print(pd.crosstab(flagged.behavior.to_numpy(), np.array([each.confirmation for each in repeats])))
    if "region" in flagged:
        pairs = [(each.region, make_frame_mask(n)) for each, n in zip(repeats, flagged.region, strict=True) if n >= 0]
        ious = [(found & frame).sum() / (found | frame).sum() for found, frame in pairs]
        baseline = np.mean([frame.mean() for _, frame in pairs])
        print(f"IoU of {len(ious)} templates: {np.mean(ious):.3f}; the whole image would give {baseline:.3f}")


if __name__ == "__main__":
    if sys.argv[2:]:
        tune_detectors(sys.argv[1])
    else:
        test_table = compare_detectors(sys.argv[1])
        contaminate_calibration(sys.argv[1], test_table)
        confirm_flagged(sys.argv[1], test_table)
