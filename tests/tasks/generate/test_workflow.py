"""`byrote.generate`."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

import byrote
from byrote.data.reading import read_samples
from tests.tiny_pipelines import build_pipeline


def read_records(directory):
    return list(map(json.loads, (directory / "images/metadata.jsonl").read_text().splitlines()))


def test_the_recorded_seed_reproduces_each_image_and_an_interrupted_call_resumes(tmp_path):
    pipeline, prompts, call_sizes = build_pipeline("sd"), ["a fox", "<b>hen"], []
    options = {"out": tmp_path, "count": 3, "steps": 1, "guidance": 1, "batch_size": 2}

    def interrupt(stage, done, total):
        if done == 4:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        byrote.generate(pipeline, prompts, progress=interrupt, **options)
    with pipeline.unet.register_forward_hook(lambda module, inputs, output: call_sizes.append(len(inputs[0]))):
        result = byrote.generate(pipeline, prompts, **options)
    assert (
        call_sizes == [2]
        and result == byrote.read_result(tmp_path)
        and "<b>" not in (tmp_path / "report.html").read_text()
    )
    assert list(read_samples(tmp_path / "images", "generated").fields["prompt"]) == prompts * 3
    for record in read_records(tmp_path):
        generator = torch.Generator().manual_seed(record["seed"])
        expected = pipeline(record["prompt"], num_inference_steps=1, guidance_scale=1, generator=generator).images[0]
        assert np.abs(np.asarray(Image.open(tmp_path / "images" / record["file_name"]), int) - expected).max() <= 1


def test_every_frame_of_a_video_is_written(tmp_path):
    result = byrote.generate(build_pipeline("wan"), "a fox", out=tmp_path, count=2, steps=2, resolution=16, frames=5)
    assert result.n_images == len([*tmp_path.glob("images/*.png")]) == 10
    assert [(record["sample"], record["frame"]) for record in read_records(tmp_path)] == [
        divmod(n, 5) for n in range(10)
    ]


@pytest.mark.parametrize(
    ("family", "prompts", "options", "message"),
    [
        ("sd", None, {}, "at least one prompt"),
        ("ddpm", "a", {}, "takes no prompts"),
        ("sd", "a", {"count": 0}, "must be from 1"),
        ("sd", "a", {"frames": 5}, "video model"),
    ],
)
def test_invalid_arguments_are_rejected(tmp_path, family, prompts, options, message):
    with pytest.raises(byrote.InputError, match=message):
        byrote.generate(build_pipeline(family), prompts, out=tmp_path, **options)
