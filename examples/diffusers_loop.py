"""byrote in a diffusers loop with accelerate. First split a directory of images: byrote split IMAGES --out data

Then: accelerate launch examples/diffusers_loop.py data/train data/holdout
"""

import sys
from pathlib import Path

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import broadcast_object_list
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel
from PIL import Image, ImageOps

import byrote

IMAGE_SIZE = 16


def main(train, holdout, steps=5000, every=250, **options):
    torch.manual_seed(0)
    files = [file for file in Path(train).rglob("*") if file.suffix.lower() in Image.registered_extensions()]
    pixels = np.array([ImageOps.fit(Image.open(file).convert("RGB"), (IMAGE_SIZE, IMAGE_SIZE)) for file in files])
    images = torch.tensor(pixels).permute(0, 3, 1, 2) / 127.5 - 1
    unet = UNet2DModel(
        sample_size=IMAGE_SIZE,
        block_out_channels=(32, 64),
        layers_per_block=1,
        down_block_types=("DownBlock2D",) * 2,
        up_block_types=("UpBlock2D",) * 2,
    )
    pipeline = DDPMPipeline(unet, DDPMScheduler(num_train_timesteps=50, beta_schedule="squaredcos_cap_v2"))
    accelerator = Accelerator()
    model, optimizer = accelerator.prepare(unet, torch.optim.AdamW(unet.parameters(), 1e-3))
    torch.manual_seed(accelerator.process_index)

    monitor = None  # its pipeline holds the unwrapped UNet
    if accelerator.is_main_process:
        monitor = byrote.Monitor(pipeline, train, holdout, out="byrote-sweep-diffusers", overwrite=True, **options)
    for step in range(1, steps + 1):
        x = images[torch.randint(len(images), (32,))].to(accelerator.device)
        noise, t = torch.randn_like(x), torch.randint(50, (len(x),), device=x.device)
        optimizer.zero_grad()
        accelerator.backward((model(pipeline.scheduler.add_noise(x, noise, t), t).sample - noise).square().mean())
        optimizer.step()
        if step % every == 0:
            if monitor:
                print(step, monitor.check(step))  # or accelerator.log(monitor.check(step), step)
                if monitor.recommended_step == step:
                    pipeline.save_pretrained(f"byrote-sweep-diffusers/step-{step}")
            if broadcast_object_list([monitor and monitor.should_stop])[0]:
                break
    if monitor:
        print(monitor.result.reason)
    return monitor and monitor.result


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) == 3 else sys.exit(__doc__)
