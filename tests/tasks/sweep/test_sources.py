"""Sweeps of the directories that training scripts write."""

import json
import shutil

import numpy as np
import peft
import pytest
import torch
from diffusers.training_utils import EMAModel
from PIL import Image
from safetensors.torch import save_file
from torch import nn

import byrote
from byrote.data import image_files
from byrote.diffusion import NetworkDenoiser, Schedule, item_losses
from byrote.models import loading
from examples import diffusers_loop, plain_loop
from tests.tiny_pipelines import IMAGE_SIZE, build_pipeline

QUICK_OPTIONS = {"samples": 6, "steps": 2, "loss_items": 4, "device": "cpu"}


def save_images(directory, images, captions=None):
    directory.mkdir(parents=True)
    for index, image in enumerate(images):
        Image.fromarray(image).save(directory / f"{index:03}.png")
    rows = [json.dumps({"file_name": f"{index:03}.png", "text": text}) for index, text in enumerate(captions or [])]
    if rows:
        (directory / "metadata.jsonl").write_text("\n".join(rows))
    return directory


@pytest.fixture(scope="module")
def data(tmp_path_factory, scenes):
    directory, captions = tmp_path_factory.mktemp("data"), [f"a {word}" for word in ("fox", "hen", "owl")] * 10
    return [
        save_images(directory / name, scenes[index::10], captions) for index, name in enumerate(("train", "holdout"))
    ]


def scale_weights(module):
    for weights in module.parameters():
        weights.data *= 1.05


def get_test_losses(result):
    return [checkpoint.test_loss for checkpoint in result.checkpoints]


def compute_test_loss(pipeline, data):
    return get_test_losses(byrote.sweep({0: byrote.load(pipeline)}, *data, **QUICK_OPTIONS))[0]


def test_a_full_run_with_ema_and_incomplete_checkpoints(tmp_path, data, monkeypatch):
    pipeline, run, expected = build_pipeline("ddpm", prediction_type="sample"), tmp_path / "run", {True: [], False: []}
    for step in (500, 1000, 1500, 2000, 10000):
        for ema in (False, True):
            scale_weights(pipeline.unet)
            expected[ema].append(compute_test_loss(pipeline, data) if step in (500, 10000) else None)
            ema_model = EMAModel(
                pipeline.unet.parameters(), model_cls=type(pipeline.unet), model_config=pipeline.unet.config
            )
            (ema_model if ema else pipeline.unet).save_pretrained(
                run / f"checkpoint-{step}" / ("unet_ema" if ema else "unet")
            )
        (run / f"checkpoint-{step}/optimizer.bin").write_bytes(b"a pickle")
    with pytest.raises(byrote.InputError, match="--base"):
        byrote.sweep(run, *data)
    pipeline.save_pretrained(run)
    (run / "logs").mkdir()
    shutil.rmtree(run / "checkpoint-1000/unet_ema")
    truncated_file = run / "checkpoint-1500/unet_ema/diffusion_pytorch_model.safetensors"
    truncated_file.write_bytes(truncated_file.read_bytes()[:-100])
    save_file({"other": torch.zeros(1)}, run / "checkpoint-2000/unet_ema/diffusion_pytorch_model.safetensors")
    opened_names, load_calls, normalize_image, load_pipeline = (
        [],
        [],
        image_files.normalize_image,
        loading.load_pipeline,
    )
    monkeypatch.setattr(
        image_files, "normalize_image", lambda image, name: opened_names.append(name) or normalize_image(image, name)
    )
    monkeypatch.setattr(loading, "load_pipeline", lambda *args: load_calls.append(args) or load_pipeline(*args))
    result = byrote.sweep(run, *data, out=tmp_path / "out", **QUICK_OPTIONS)
    assert [checkpoint.step for checkpoint in result.checkpoints] == [
        500,
        10000,
    ]  # the final model is the last one's EMA
    assert get_test_losses(result) == pytest.approx(expected[True][::4])
    assert [message.split(":")[0] for message in result.skipped] == [
        f"checkpoint-{index}" for index in (1000, 1500, 2000)
    ]
    assert (len(load_calls), sum(name.startswith("holdout") for name in opened_names)) == (
        1,
        30 + 4,
    )  # thumbnails, and losses
    assert get_test_losses(byrote.sweep(run, *data, ema=False, **QUICK_OPTIONS))[::4] == pytest.approx(
        expected[False][::4]
    )

    scale_weights(pipeline.unet)
    pipeline.save_pretrained(run)
    stages = set()
    second_result = byrote.sweep(
        run, *data, out=tmp_path / "out", progress=lambda stage, *_: stages.add(stage), **QUICK_OPTIONS
    )
    assert (get_test_losses(second_result)[:2], second_result.checkpoints[2].name) == (get_test_losses(result), "final")
    assert {stage for stage in stages if stage.startswith("Losses")} == {"Losses of final"}


@pytest.fixture(scope="module")
def lora_run(tmp_path_factory, data):
    """A run with LoRAs on the text encoder too. Returns its directory and each checkpoint's test loss."""
    directory, pipeline, expected = tmp_path_factory.mktemp("lora"), build_pipeline("sd", prediction_type="sample"), []
    pipeline.save_pretrained(directory / "base")
    torch.manual_seed(0)
    for component, target in ((pipeline.unet, "to_v"), (pipeline.text_encoder, "v_proj")):
        component.add_adapter(peft.LoraConfig(r=2, lora_alpha=2, target_modules=[target], init_lora_weights=False))
    for name in ("checkpoint-5", "checkpoint-10", ""):
        for component in (pipeline.unet, pipeline.text_encoder):
            for weights in filter(lambda weights: weights.requires_grad, component.parameters()):
                weights.data *= 1.5
        layers = [peft.get_peft_model_state_dict(component) for component in (pipeline.unet, pipeline.text_encoder)]
        pipeline.save_lora_weights(directory / "run" / name, *layers)
        expected.append(compute_test_loss(pipeline, data))
    return directory, expected


def test_a_lora_run_with_captions(lora_run, data):
    directory, expected = lora_run
    result = byrote.sweep(directory / "run", *data, base=directory / "base", **QUICK_OPTIONS)
    assert get_test_losses(result) == pytest.approx(expected, rel=1e-5)
    assert len({*get_test_losses(result), result.base.test_loss}) == 4
    assert (result.settings["guidance"], result.caption_coverage > 0) == (7.5, True)


def test_a_run_that_started_from_a_lora(lora_run, data, tmp_path):
    directory, expected = lora_run
    initial_lora, options = directory / "run/checkpoint-5", {"base": directory / "base", **QUICK_OPTIONS}
    pipeline = byrote.load(directory / "base", device="cpu").pipeline
    for name in ("checkpoint-5", "checkpoint-10"):
        pipeline.load_lora_weights(directory / "run" / name, adapter_name=name)
    pipeline.set_adapters(["checkpoint-5", "checkpoint-10"])
    stacked = byrote.sweep(directory / "run", *data, lora=initial_lora, **options)
    assert [stacked.base.test_loss, get_test_losses(stacked)[1]] == pytest.approx(
        [expected[0], compute_test_loss(pipeline, data)], rel=1e-4
    )

    # A full checkpoint includes the initial weights, so it replaces its component; the others keep the LoRA.
    pipeline.delete_adapters("checkpoint-10")
    pipeline.fuse_lora()
    pipeline.unload_lora_weights()
    scale_weights(pipeline.unet)
    pipeline.unet.save_pretrained(tmp_path / "checkpoint-1/unet")
    assert get_test_losses(byrote.sweep(tmp_path, *data, lora=initial_lora, **options)) == pytest.approx(
        [compute_test_loss(pipeline, data)], rel=1e-4
    )


def test_without_a_holdout_near_copy_rates_are_compared_with_the_base_model(lora_run, scenes, tmp_path, monkeypatch):
    def decode(self, latents):  # with a LoRA, half of the samples are copies
        copy_count = len(latents) // 2 if hasattr(self.network, "peft_config") else 0
        images = np.concatenate([scenes[:copy_count], scenes[100 : 100 + len(latents) - copy_count]])
        return nn.functional.avg_pool2d(torch.tensor(images).permute(0, 3, 1, 2) / 127.5 - 1, 32 // IMAGE_SIZE)

    directory, train = lora_run[0], save_images(tmp_path / "dog", scenes[:12])
    with pytest.raises(byrote.InputError, match="--prompt"):
        byrote.sweep(directory / "run", train, base=directory / "base", **QUICK_OPTIONS)
    monkeypatch.setattr("byrote.models.pipelines.PipelineDenoiser.decode", decode)
    result = byrote.sweep(
        directory / "run",
        train,
        base=directory / "base",
        prompt="a <b>dog",
        out=tmp_path,
        **QUICK_OPTIONS | {"samples": 20},
    )
    assert [checkpoint.near_copy_rate for checkpoint in (result.base, *result.checkpoints)] == [0, 0.5, 0.5, 0.5]
    assert (result.recommended_step, "against 0.0% for the base model" in result.reason) == (None, True)
    assert result.checkpoints[0].audit.exhibits[0].pictures[0] in (tmp_path / "report.html").read_text()


class Linear(nn.Linear):
    def forward(self, z, t):
        return super().forward(z)


def build_custom_model():
    return NetworkDenoiser(Linear(8, 8), Schedule.linear(20), (8, 8), "sample")


def test_a_custom_network_on_images_with_a_custom_value_range(tmp_path, scenes):
    train, holdout = np.split(scenes[:, ::4, ::4, 0].astype(np.float32) / 255, 2)
    model = build_custom_model()
    (tmp_path / "checkpoint-9").mkdir()
    for file in ("step-3.safetensors", "checkpoint-9/model.safetensors"):
        scale_weights(model.network)
        save_file(model.network.state_dict(), tmp_path / file)
    result = byrote.sweep(
        tmp_path, train, holdout, base="tests.tasks.sweep.test_sources:build_custom_model", samples=20
    )
    expected = item_losses(model, torch.tensor(train), result.loss_steps).mean()
    assert (result.checkpoints[1].train_loss, result.settings["space"]) == (pytest.approx(float(expected)), "pixels")


def test_a_shareable_sweep_contains_no_user_data(lora_run, data, tmp_path):
    directory = lora_run[0]
    byrote.sweep(directory / "run", *data, base=directory / "base", shareable=True, out=tmp_path, **QUICK_OPTIONS)
    text = (tmp_path / "result.json").read_text()
    assert not any(secret in text for secret in ("data:image", ".png", "a fox", str(data[0])))


def test_the_examples_run(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with torch.random.fork_rng(devices=[]):
        plain_result = plain_loop.main(steps=200)
        diffusers_result = diffusers_loop.main(*data, steps=2, every=1, samples=4, loss_items=4)
    assert (plain_result.recommended_step, [checkpoint.step for checkpoint in diffusers_result.checkpoints]) == (
        200,
        [1, 2],
    )
    assert byrote.read_result("byrote-sweep-diffusers") == diffusers_result
