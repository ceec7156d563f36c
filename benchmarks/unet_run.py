"""Trains a small UNet2DModel on 200 Fashion-MNIST images until it copies them, for `benchmarks.sweep`.

python -m benchmarks.unet_run DIRECTORY writes train/, holdout/ and fresh/ (a second holdout), and run/ in the layout
of diffusers' train_unconditional.py with EMA on. It resumes from its last checkpoint.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from accelerate import Accelerator
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel
from diffusers.training_utils import EMAModel
from PIL import Image

from benchmarks.datasets import read_fashion, resize_images

IMAGE_SIZE, BATCH_SIZE = 16, 32
SPLIT_SIZES = {"train": 200, "holdout": 5000, "fresh": 5000}
CHECKPOINT_STEPS = (0, 100, 200, 400, 600, 900, 1300, 2000, 3000, 4500, 7000, 10_000, 13_000)


def main(directory):
    images = resize_images(
        np.random.default_rng(0).permutation(read_fashion())[: sum(SPLIT_SIZES.values())], IMAGE_SIZE
    )
    for name, split in zip(SPLIT_SIZES, np.split(images, np.cumsum(list(SPLIT_SIZES.values()))), strict=False):
        (directory / name).mkdir(parents=True, exist_ok=True)
        for index, image in enumerate(split):
            Image.fromarray(image).save(directory / name / f"{index:04}.png")
    train = torch.tensor(images[: SPLIT_SIZES["train"], None]) / 127.5 - 1

    torch.manual_seed(0)
    unet = UNet2DModel(
        sample_size=IMAGE_SIZE, in_channels=1, out_channels=1, block_out_channels=(16, 32, 64), layers_per_block=1,
        norm_num_groups=8, attention_head_dim=32,
        down_block_types=("DownBlock2D",) * 3, up_block_types=("UpBlock2D",) * 3,
    )  # fmt: skip
    scheduler = DDPMScheduler(prediction_type="sample")
    ema = EMAModel(unet.parameters(), model_cls=UNet2DModel, model_config=unet.config)
    accelerator = Accelerator(cpu=True)
    unet, optimizer = accelerator.prepare(unet, torch.optim.AdamW(unet.parameters(), 2e-3, (0.9, 0.99), fused=True))

    def save_checkpoint(models, weights, checkpoint):
        """Save in the layout of the official script."""
        ema.save_pretrained(Path(checkpoint, "unet_ema"))
        unet.save_pretrained(Path(checkpoint, "unet"))
        weights.pop()

    def load_checkpoint(models, checkpoint):
        ema.load_state_dict(EMAModel.from_pretrained(Path(checkpoint, "unet_ema"), UNet2DModel).state_dict())
        models.pop().load_state_dict(UNet2DModel.from_pretrained(checkpoint, subfolder="unet").state_dict())

    accelerator.register_save_state_pre_hook(save_checkpoint)
    accelerator.register_load_state_pre_hook(load_checkpoint)
    if resume_step := max(
        (step for step in CHECKPOINT_STEPS if (directory / f"run/checkpoint-{step}").exists()), default=0
    ):
        accelerator.load_state(directory / f"run/checkpoint-{resume_step}")
    for step in range(resume_step, CHECKPOINT_STEPS[-1] + 1):
        if step in CHECKPOINT_STEPS:
            accelerator.save_state(directory / f"run/checkpoint-{step}")
            ema.store(unet.parameters())
            ema.copy_to(unet.parameters())
            DDPMPipeline(unet, scheduler).save_pretrained(directory / "run")
            ema.load_arrays(unet.parameters())
        x, t = train[torch.randint(len(train), (BATCH_SIZE,))], torch.randint(600, (BATCH_SIZE,))
        t[: BATCH_SIZE // 8] = torch.randint(1000, (BATCH_SIZE // 8,))  # the highest noise levels need little training
        optimizer.param_groups[0]["lr"] = 2e-3 * min((step + 1) / 100, 1)
        optimizer.zero_grad()
        accelerator.backward((unet(scheduler.add_noise(x, torch.randn_like(x), t), t).sample - x).square().mean())
        optimizer.step()
        ema.step(unet.parameters())


if __name__ == "__main__":
    main(Path(sys.argv[1]))
