"""Sweeps of the output directories of kohya's sd-scripts, ai-toolkit, OneTrainer and diffusers' scripts."""

import json
import re

import pytest
import torch
import yaml
from PIL import Image
from safetensors.torch import save_file

import byrote
from byrote.data.reading import read_samples
from byrote.tasks.sweep.conditioning import Conditioning
from byrote.tasks.sweep.options import LoadOptions, SweepOptions
from byrote.tasks.sweep.run_directory import open_run
from byrote.tasks.sweep.trainer_settings import read_trainer_settings
from tests.paths import ROOT
from tests.tiny_pipelines import build_pipeline

LAYER = "lora_unet_down_blocks_0_attentions_0_transformer_blocks_0_attn2_to_v"
TIME = "2026-08-19_10-11-12"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    build_pipeline("sd", prediction_type="sample").save_pretrained(directory := tmp_path_factory.mktemp("base"))
    return directory


def save_lora(file, step, metadata=None):
    """Save a LoRA whose weights depend only on `step`."""
    file.parent.mkdir(parents=True, exist_ok=True)
    tensors = {f"{LAYER}.lora_down.weight": torch.ones(1, 8), f"{LAYER}.lora_up.weight": torch.full((8, 1), step / 1e3)}
    save_file(tensors, file.with_name(f"{file.name}.safetensors"), (metadata or {}) | {"name": file.name})


def save_image(file, image):
    file.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(image).save(file)


def list_checkpoints(run, **options):
    source = open_run(run, "auto", LoadOptions(device="cpu", **options))
    ignored_names = {name for note in source.notes for name in note.names}
    return (
        [(candidate.step, candidate.name.removesuffix(".safetensors")) for candidate in source.candidates(None)],
        ignored_names,
        source.trigger,
    )


def test_kohya_orders_epochs_among_steps_and_counts_each_step_once(base, tmp_path):
    tags = json.dumps({"10_dog": {"outdoors": 3, "sks dog": 15}})
    for name, step in {
        "dog2-step00000500": 500,
        "dog2-000002": 300,
        "dog2-000004": 600,
        "dog2-step00000600": 600,
        "dog2": 750,
    }.items():
        save_lora(
            tmp_path / name, step, {"ss_steps": str(step), "ss_sd_model_name": str(base), "ss_tag_frequency": tags}
        )
    save_lora(tmp_path / "dog2-step00000500-state/model", 500)
    (tmp_path / "old.ckpt").write_bytes(b"pickle")
    expected = [(300, "dog2-000002"), (500, "dog2-step00000500"), (600, "dog2-000004"), (750, "final")]
    assert list_checkpoints(tmp_path) == (expected, {"dog2-step00000500-state", "old.ckpt"}, "sks dog")
    save_lora(tmp_path / "cat-step00000500", 1)
    with pytest.raises(byrote.InputError, match="both have step 500"):
        list_checkpoints(tmp_path)


def test_kohya_without_metadata_names_the_files_that_it_cannot_order(base, tmp_path):
    for name, step in {"at-step00000500": 500, "epoch-000002": 300, "last": 750}.items():
        save_lora(tmp_path / name, step)
    assert list_checkpoints(tmp_path, base=base) == (
        [(500, "at-step00000500"), (501, "final")],
        {"epoch-000002.safetensors"},
        None,
    )


@pytest.mark.parametrize("has_metadata", [True, False])
def test_ai_toolkit_puts_the_final_model_last(base, tmp_path, has_metadata):
    for name, step in {"dog_v1_000000250": 250, "dog_v1_000001000": 1000, "dog_v1": 1200}.items():
        save_lora(
            tmp_path / "dog_v1" / name, step, {"training_info": json.dumps({"step": step})} if has_metadata else {}
        )
    (tmp_path / "dog_v1/optimizer.pt").write_bytes(b"pickle")
    process = {"trigger_word": "p3r5on", "model": {"name_or_path": str(base)}, "datasets": [{"resolution": [512, 768]}]}
    (tmp_path / "dog_v1/config.yaml").write_text(yaml.safe_dump({"job": "extension", "config": {"process": [process]}}))
    expected = [(250, "dog_v1_000000250"), (1000, "dog_v1_000001000"), (1200 if has_metadata else 1001, "final")]
    assert list_checkpoints(tmp_path) == list_checkpoints(tmp_path / "dog_v1") == (expected, {"optimizer.pt"}, "p3r5on")


def test_onetrainer_orders_by_the_global_step_and_finds_the_final_model_outside(base, tmp_path):
    run = tmp_path / "workspace/run"
    for step, suffix in ((90, "0-90"), (100, "1-0"), (200, "2-0")):
        save_lora(run / f"save/dog{TIME}-save-{step}-{suffix}", step)
    save_lora(run / f"backup/{TIME}-backup-100-1-0/lora/lora", 100)
    save_lora(tmp_path / "models/dog", 250)
    (run / "config").mkdir()
    config = {"base_model_name": str(base), "output_model_destination": "models/dog.safetensors", "resolution": "512"}
    (run / f"config/{TIME}.json").write_text(json.dumps(config))
    checkpoints, ignored_names, _ = list_checkpoints(run)
    assert ([step for step, _ in checkpoints], checkpoints[-1][1], ignored_names) == (
        [90, 100, 200, 201],
        "final",
        {"backup"},
    )


def test_a_textual_inversion_run_is_swept_and_its_hub_token_reaches_no_output(base, tmp_path, scenes, run):
    (logs := tmp_path / "run/logs/textual_inversion/1.5").mkdir(parents=True)
    hparams = {
        "pretrained_model_name_or_path": str(base),
        "hub_token": "hf_secret",
        "max_train_steps": 200,
        "resolution": 8,
    }
    (logs / "hparams.yml").write_text(yaml.safe_dump(hparams))
    for name, value in {"-steps-100": 1.0, "-steps-200": 2.0, "": 2.0}.items():
        save_file({"<fox>": torch.arange(8.0)[None] ** value}, tmp_path / f"run/learned_embeds{name}.safetensors")
    save_lora(tmp_path / "run/checkpoint-200/model", 1)
    for index, image in enumerate(scenes[:6]):
        save_image(tmp_path / f"images/{index}.png", image)
    status, *outputs = run("sweep", "run", "--train", "images", "--steps", "1", "--samples", "4")
    result = byrote.read_result("byrote-sweep")
    assert (status, [checkpoint.step for checkpoint in result.checkpoints], result.settings["width"]) == (
        0,
        [100, 200],
        8,
    )
    assert len({checkpoint.train_loss for checkpoint in (result.base, *result.checkpoints)}) == 3
    files = [file.read_bytes() for file in (tmp_path / "byrote-sweep").rglob("*") if file.is_file()]
    assert not any(b"hf_secret" in content for content in [*files, *map(str.encode, outputs)])


@pytest.mark.parametrize("name", ["os:getcwd", "v1-5-pruned.safetensors", "models/sd.safetensors"])
def test_a_recorded_base_is_never_imported_or_guessed(tmp_path, name):
    save_lora(tmp_path / "dog", 1, {"ss_sd_model_name": name})
    assert read_trainer_settings(tmp_path).find_base() is None
    with pytest.raises(byrote.InputError, match=r"was not found\. Pass the base model"):
        list_checkpoints(tmp_path)


@pytest.mark.parametrize(
    "pattern",
    [
        "sample/dog_v2_{step:06}_{index:02}_20260216101112_42.png",
        "sample/dog_20230216101112_{step:06}_{index:02}.png",
        "samples/1755000000{index:03}__{step:09}_{index}.jpg",
        f"samples/{{index}} - a dog 2/{TIME}-training-sample-{{step}}-3-7.jpg",
    ],
)
def test_a_trainers_samples_are_swept_without_a_model(tmp_path, scenes, pattern):
    images = scenes[:, :15, :15]
    for step, offset in ((1000, 0), (250, 100)):
        for index in range(8):
            save_image(tmp_path / "run" / pattern.format(step=step, index=index), images[offset + index])
    save_lora(tmp_path / "run/dog", 1)
    for directory in (tmp_path / "run", tmp_path / "run" / pattern.split("/")[0]):
        result = byrote.sweep(directory, images[:30])
        assert [(checkpoint.step, checkpoint.audit.n_generated) for checkpoint in result.checkpoints] == [
            (250, 8),
            (1000, 8),
        ]
        assert result.checkpoints[0].near_copy_rate == 0 < result.checkpoints[1].near_copy_rate


def test_captions_come_from_sidecars_directory_names_and_the_trigger(tmp_path, scenes):
    names = [
        "10_sks dog/a.png",
        "10_sks dog/b.png",
        "c.png",
        "d.png",
        "e.png",
        "e-masklabel.png",
        "_latent_cache/f.png",
    ]
    for name, image in zip(names, scenes, strict=False):
        save_image(tmp_path / name, image)
    (tmp_path / "10_sks dog/a.caption").write_text("a caf\u00e9", "utf-16")
    (tmp_path / "c.TXT").write_text("\ufeff\r\n[trigger] on grass\r\nan alternative\r\n")
    (tmp_path / "d.txt").write_text("")
    images = read_samples(tmp_path, "train")
    expected = ["a caf\u00e9", "sks dog", "ohwx on grass", "ohwx", "ohwx"]
    assert Conditioning(True, [images], SweepOptions(trigger="ohwx")).captions == expected
    assert {name for note in images.notes for name in note.names} == set(names[5:])


def test_the_guides_command_runs_on_a_kohya_directory(base, tmp_path, scenes, run):
    for name, step in {"dog-step00000100": 100, "dog": 200}.items():
        save_lora(tmp_path / "my-lora-run" / name, step, {"ss_steps": str(step), "ss_sd_model_name": str(base)})
    for index, image in enumerate(scenes[:6, :15, :15]):
        save_image(tmp_path / f"my-photos/10_sks dog/{index}.png", image)
    (command,) = re.findall(r"```sh\nbyrote (.*)\n```", (ROOT / "docs/fine-tune.md").read_text())
    status, stdout, _ = run(*command.split(), "--steps", "1", "--samples", "48")
    result = byrote.read_result("byrote-sweep")
    assert (status, [checkpoint.step for checkpoint in result.checkpoints]) == (0, [100, 200])
    assert "Close copies" in stdout and result.checkpoints[0].subject[0].picture_prompts == ["sks dog"] * 4
