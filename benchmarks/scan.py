"""Throughput of `byrote.Scanner`, compared with a loop that runs both branches of one prompt at a time.

python -m benchmarks.scan [sd].
The loop uses the same detector on the same points, and calls the pipeline's own UNet
with the two branches in one batch, as the published programs do. `sd` takes Stable Diffusion 1's architecture with
random weights. A scan's one-time setup is timed separately.
"""

import sys

import diffusers
import numpy as np
import torch
import transformers

import byrote
from benchmarks.measuring import time_call
from byrote.geometry import Field, SharedProbeCache
from byrote.geometry.detectors import DEFAULT_DETECTOR, DETECTORS, run_detector
from byrote.geometry.scoring import score_prompts
from byrote.models.testbed import Testbed
from tests import tiny_pipelines


def build_stable_diffusion():
    """Build Stable Diffusion 1 with random weights. Its small VAE and vocabulary do not affect a scan's cost."""
    config = transformers.CLIPTextConfig(
        hidden_size=768, intermediate_size=3072, num_attention_heads=12, bos_token_id=0, eos_token_id=1
    )
    tiny = tiny_pipelines.build_pipeline("sd")
    components = {
        "unet": diffusers.UNet2DConditionModel(sample_size=64, cross_attention_dim=768).eval(),
        "text_encoder": transformers.CLIPTextModel(config).eval(),
    }
    return move_to_gpu(diffusers.StableDiffusionPipeline(**tiny.components | components, requires_safety_checker=False))


def move_to_gpu(pipeline):
    """Move `pipeline` to the GPU in float16, as `byrote.load` does. Without a GPU the pipeline is unchanged."""
    return pipeline.to("cuda", torch.float16) if torch.cuda.is_available() else pipeline


class TwoBranchField(Field):
    def __init__(self, probes, prompt):
        super().__init__(probes, probes.denoiser.embed([prompt]))
        self.states = torch.cat([*self.condition.values(), *probes.null_condition.values()])
        self.predictions = {}

    def prefetch(self, points):
        pass

    def predict_branches(self, z, t):
        if (key := (t, z.detach().cpu().numpy().tobytes())) not in self.predictions:
            model = self.probes.denoiser
            doubled_z = z.reshape(1, *self.shape).repeat(2, 1, 1, 1)
            output = model.pipeline.unet(doubled_z.to(self.states.dtype), t - 1, self.states).sample.float()
            self.predictions[key] = model.convert_output(
                output, doubled_z, torch.tensor([t, t], device=z.device)
            ).sample
        return self.predictions[key]

    def predict_both(self, z, t):
        return self.bound(z, t), self.free(z, t)

    def bound(self, z, t):
        return self.predict_branches(z, t)[:1]

    def free(self, z, t):
        return self.predict_branches(z, t)[1].view(z.shape)


@torch.no_grad()
def compare_scans(model, name, prompts, loop_count):
    detector, probes = DETECTORS[name](), SharedProbeCache(model)
    _, setup_seconds = time_call(lambda: score_prompts(probes, detector, ["a first prompt"]))
    if model.device.type == "cuda":  # cuDNN plans each new batch shape on its first call
        score_prompts(probes, detector, prompts)
        run_detector(detector, TwoBranchField(probes, prompts[0]))
    scores, seconds = time_call(lambda: score_prompts(probes, detector, prompts)["score"])
    loop_scores, loop_seconds = time_call(
        lambda: [run_detector(detector, TwoBranchField(probes, prompt)).value.item() for prompt in prompts[:loop_count]]
    )
    difference = np.abs(scores[:loop_count] - loop_scores).max()
    # In float16 the batch size changes the rounding, so the difference is printed instead.
    assert model.device.type == "cuda" or np.allclose(scores[:loop_count], loop_scores, rtol=0.01, atol=0.01)
    byrote_per_prompt, loop_per_prompt = seconds / len(prompts), loop_seconds / loop_count
    print(
        f"{name}: {1 / byrote_per_prompt:.4g} prompts per second, the loop {1 / loop_per_prompt:.4g}: "
        f"{loop_per_prompt / byrote_per_prompt:.2f}x; "
        f"the first prompt takes {setup_seconds:.3g} s; scores differ by {difference:.2g} at most, "
        f"and their standard deviation is {scores.std():.2g}",
        flush=True,
    )


def main():
    if sys.argv[1:] == ["sd"]:
        model = byrote.load(build_stable_diffusion())
        if model.device.type == "cuda":
            for name in (DEFAULT_DETECTOR, "magnitude"):
                compare_scans(model, name, Testbed().prompts().prompt.tolist()[:256], 32)
        else:
            compare_scans(model, DEFAULT_DETECTOR, ["a red fox", "two hens"], 2)
            compare_scans(model, "magnitude", ["a red fox", "two hens", "a barn", "an owl"], 3)
    else:
        model, prompts = byrote.load("testbed"), Testbed().prompts().prompt.tolist()[:1024]
        for name in DETECTORS:
            compare_scans(model, name, prompts, 60)


if __name__ == "__main__":
    main()
