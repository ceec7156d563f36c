"""Fine-tunes a LoRA of the testbed on captioned images outside its training set, to validate a conditional sweep.

python -m benchmarks.lora_run DIRECTORY writes train/, holdout/ and run/, in the layout of diffusers'
train_text_to_image_lora.py. Then:
byrote sweep DIRECTORY/run --base testbed --train DIRECTORY/train --holdout DIRECTORY/holdout
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import peft
import torch
from diffusers.utils import convert_state_dict_to_diffusers
from PIL import Image

import byrote
from byrote.diffusion import denoising_loss
from byrote.lab.testbed.catalog import sample_catalog
from byrote.lab.testbed.recipes import RECIPES
from byrote.lab.testbed.training import convert_to_tensor

SPLIT_SIZES = {"train": 64, "holdout": 640}
CHECKPOINT_STEPS = (5, 40, 150, 600)
BATCH_SIZE = 32


def main(directory):
    images, traits = (recipe := RECIPES["fashion"]).read_dataset(None)
    base_indices = sample_catalog(recipe, images, traits, 0).image_indices
    catalog = sample_catalog(recipe, images, traits, 2)
    entries = pd.DataFrame(catalog.entries).query(
        "picture not in @base_indices", local_dict={"base_indices": base_indices}
    )
    entries = entries.sample(sum(SPLIT_SIZES.values()), random_state=0)
    splits = dict(zip(SPLIT_SIZES, (entries[: SPLIT_SIZES["train"]], entries[SPLIT_SIZES["train"] :]), strict=True))
    for name, split in splits.items():
        (directory / name).mkdir(parents=True, exist_ok=True)
        for image_index in split.picture:
            Image.fromarray(np.pad(images[image_index], 2)).save(directory / name / f"{image_index}.png")
        metadata = pd.DataFrame({"file_name": split.picture.astype(str) + ".png", "text": split.prompt})
        metadata.to_json(directory / name / "metadata.jsonl", orient="records", lines=True)

    torch.manual_seed(0)
    model = byrote.load("testbed")
    latents = model.encode(convert_to_tensor(images[splits["train"].picture]))
    states = model.encode_text(splits["train"].prompt.tolist())[0]["encoder_hidden_states"]
    targets = ["to_q", "to_k", "to_v", "to_out.0"]
    model.network.add_adapter(
        peft.LoraConfig(r=32, lora_alpha=32, init_lora_weights="gaussian", target_modules=targets)
    )
    optimizer = torch.optim.AdamW([weights for weights in model.network.parameters() if weights.requires_grad], 5e-3)
    for step in range(1, CHECKPOINT_STEPS[-1] + 1):
        rows, t = torch.randint(len(latents), (BATCH_SIZE,)), torch.randint(1, 1001, (BATCH_SIZE,))
        optimizer.zero_grad()
        condition = {"encoder_hidden_states": states[rows]}
        denoising_loss(model, latents[rows], t, torch.randn_like(latents[rows]), condition).mean().backward()
        optimizer.step()
        if step in CHECKPOINT_STEPS:
            layers = convert_state_dict_to_diffusers(peft.get_peft_model_state_dict(model.network))
            model.pipeline.save_lora_weights(directory / f"run/checkpoint-{step}", unet_lora_layers=layers)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
