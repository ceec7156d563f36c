"""A guard's check of every output against the training images."""

import diffusers
import numpy as np
import pytest
import torch
from diffusers.pipelines.stable_diffusion import StableDiffusionPipelineOutput
from PIL import Image

import byrote
from byrote.models.testbed import BUNDLED_DIRECTORY
from byrote.tasks.mitigate.output_check import OutputCheck
from byrote.tasks.mitigate.train_matching import find_training_matches

CONVERTERS = {
    "pil": lambda images: list(map(Image.fromarray, images)),
    "np": lambda images: images / np.float32(255),
    "pt": lambda images: torch.tensor(images).permute(0, 3, 1, 2) / 255,
}


@pytest.mark.parametrize("return_dict", [True, False])
@pytest.mark.parametrize("output_type", CONVERTERS)
def test_only_copies_are_replaced_with_their_flags(scenes, output_type, return_dict):
    images, convert = scenes[:, :14, :14], CONVERTERS[output_type]
    batches, calls = iter([[100, 3, 4], [101, 102, 5], [103, 6, 104]]), []

    def generate(**arguments):
        calls.append(arguments)
        rows = next(batches)
        return (
            StableDiffusionPipelineOutput(convert(images[rows]), rows) if return_dict else (convert(images[rows]), rows)
        )

    check = OutputCheck(byrote.CopyIndex(images[:50]))
    output = check.generate_without_copies(generate, {"latents": 1, "eta": 0})
    assert (check.generation_count, check.matched_items) == (3, ["3", "4", "5"])
    assert output[1] == [100, 102, 104] and np.array_equal(output[0], convert(images[[100, 102, 104]]))
    assert calls == [{"latents": 1, "eta": 0}, {"eta": 0}, {"eta": 0}]


def test_a_copy_is_found_at_either_end_of_a_wide_or_tall_image(scenes):
    images = scenes[:, :14, :14]
    index = byrote.CopyIndex(images[:50])
    for axis in (1, 2):
        extended = np.concatenate([images[[3, 100, 101]], images[[102, 103, 4]]], axis)
        assert find_training_matches(index, extended) == {0: "3", 2: "4"}


def test_a_memorized_prompt_that_is_not_flagged_is_refused(tmp_path):
    pipe = diffusers.StableDiffusionPipeline.from_pretrained(BUNDLED_DIRECTORY)
    pipe.set_progress_bar_config(disable=True)
    table = byrote.Testbed().prompts("tuning")
    prompt, *others = table.prompt[table.label == "memorized"][:12]
    serving = {"num_inference_steps": 10, "guidance_scale": 3, "generator": torch.Generator().manual_seed(0)}
    byrote.CopyIndex(pipe([prompt, *others], **serving).images).save(tmp_path / "index.npz")

    def score_blindly(field):
        return field.condition["encoder_hidden_states"].flatten(1)[:, -1]

    calibration = byrote.Scanner(pipe, [prompt, *others], detector=score_blindly, rate=0.08).calibration
    guard = byrote.Guard(pipe, calibration, detector=score_blindly, rate=0.08, train=tmp_path / "index.npz")
    unflagged = next(text for text in (prompt, *others) if not guard.check(text).flagged)
    with pytest.raises(byrote.MitigationError, match="matched a training image"):
        guard(unflagged, **serving)
    event = guard.last_event
    assert (event.outcome, event.statuses, event.generation_count) == ("refused", ["unflagged"], 4)
    assert event.matched_items == [str([prompt, *others].index(unflagged))] * 4
    with pytest.raises(byrote.InputError, match="latents"):
        guard(unflagged, output_type="latent")
