"""A guard with `train=` around a DreamBooth fine-tune that copies, and its overhead on unflagged requests.

python -m benchmarks.guard [overhead]. It requires Fashion-MNIST.
"""

import sys
from collections import Counter
from contextlib import suppress
from functools import partial

import numpy as np
import torch

import byrote
from benchmarks.dreambooth import fine_tune
from benchmarks.measuring import time_implementations
from benchmarks.testbeds import (
    DIRECTORIES,
    build_evaluator,
    get_training_images,
    get_unseen_images,
    load_testbed,
    pad_images,
)
from byrote.geometry import Field, Rollout, SharedProbeCache
from byrote.lab.testbed.copies import CopyRule, reconstruct_images

PROMPT = "a sks bag"
REQUEST_COUNT = 500


class BaseReferenceField(Field):
    """Takes the unconditional branch from the base model."""

    def free(self, z, t):
        return Field(SharedProbeCache(load_testbed("fashion")[0]), self.condition).free(z, t)

    def predict_both(self, z, t):
        return self.bound(z, t), self.free(z, t)


def guard_dreambooth():
    bags = get_unseen_images(build_evaluator("fashion").catalog, "bag")
    model = fine_tune(train := bags[300:315], PROMPT, [600], 0)[600]
    rule = CopyRule(reconstruct_images(model, train), np.arange(len(train)))
    condition = model.encode_text([PROMPT, *byrote.Testbed().prompts("calibration").prompt])[0]
    for field_class in (Field, BaseReferenceField):
        with torch.no_grad():
            scores = Rollout()(field_class(SharedProbeCache(model), condition))
        print(f"{field_class.__name__}: p = {(scores >= scores[0]).float().mean():.3f}")
    options = {"num_inference_steps": 10, "guidance_scale": 3, "output_type": "np", "generator": torch.manual_seed(1)}
    unguarded = np.rint(255 * model.pipeline([PROMPT] * 100, **options).images).astype(np.uint8)
    chance = rule(reconstruct_images(model, bags[:300])).copied.mean()
    print(f"Without a guard, {rule(unguarded).copied.mean():.0%} are copies. Of other real bags, {chance:.0%} are.")
    guard = byrote.Guard(model.pipeline, byrote.Scanner(model).calibration, train=pad_images(train))
    served, outcomes = [], Counter()
    for _ in range(REQUEST_COUNT):
        with suppress(byrote.MitigationError):
            served.append(np.rint(255 * guard(PROMPT, **options).images[0]).astype(np.uint8))
        outcomes[guard.last_event.outcome] += 1
    matches = rule(np.array(served))
    print(f"{dict(outcomes)}: {matches.copied.sum()} of {len(served)} served are copies")


def measure_overhead():
    for name in DIRECTORIES:
        model, testbed = load_testbed(name)
        model.pipeline.set_progress_bar_config(disable=True)
        index = byrote.CopyIndex(get_training_images(build_evaluator(name).catalog))
        calibrations = {
            text: byrote.Scanner(model, detector=text).calibration for text in ("rollout", "magnitude,level=0.3")
        }
        servers = {"pipeline": model.pipeline, "rollout alone": byrote.Guard(model.pipeline, calibrations["rollout"])}
        servers |= {
            f"{text} and train": byrote.Guard(model.pipeline, calibration, train=index)
            for text, calibration in calibrations.items()
        }
        prompt = testbed.prompts("test").query("kind == 'unseen'").prompt.iloc[0]

        def serve(server, prompt=prompt):
            return server(prompt, num_inference_steps=30, guidance_scale=3, generator=torch.manual_seed(0))

        _, seconds = time_implementations({label: partial(serve, server) for label, server in servers.items()}, 7)
        plain = seconds.pop("pipeline")
        assert all(servers[label].last_event.outcome == "passed" for label in seconds)
        print(f"{name}: {plain:.2f} s;", *(f"{label} +{value / plain - 1:.1%};" for label, value in seconds.items()))


if __name__ == "__main__":
    (measure_overhead if sys.argv[1:] else guard_dreambooth)()
