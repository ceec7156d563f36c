import diffusers
import pytest
import torch

from byrote.models.testbed import BUNDLED_DIRECTORY, Testbed

TUNING = Testbed().prompts("tuning")
MEMORIZED = TUNING.prompt[TUNING.label == "memorized"].tolist()
SERVED = {"num_inference_steps": 10, "guidance_scale": 3, "output_type": "np"}


def make_generator(seed=0):
    return torch.Generator().manual_seed(seed)


@pytest.fixture
def pipe():
    pipeline = diffusers.StableDiffusionPipeline.from_pretrained(BUNDLED_DIRECTORY)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline
