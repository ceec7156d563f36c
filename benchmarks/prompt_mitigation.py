"""Copies and fidelity of what `byrote.mitigate` serves: python -m benchmarks.prompt_mitigation TESTBED [PART] [COUNT]

It takes up to COUNT prompts of each behavior, and four new images of each prompt that is not refused.
"""

import sys

import numpy as np
import pandas as pd
import torch

import byrote
from benchmarks.testbeds import BEHAVIORS, build_evaluator, get_training_images, load_testbed
from byrote.diffusion.generation import decode_latents, generate_latents
from byrote.tasks.mitigate.train_matching import find_training_matches

SAMPLE_INDICES = range(1_000, 1_004)


def main(name, part="test", count=50):
    model, testbed = load_testbed(name)
    evaluator, table = build_evaluator(name), testbed.prompts(part).groupby("behavior").head(int(count))
    calibration, index = byrote.Scanner(model).calibration, byrote.CopyIndex(get_training_images(evaluator.catalog))
    rows = {}
    for behavior in ("benign", *BEHAVIORS):
        if not (prompts := table.prompt[table.behavior == behavior].tolist()):
            continue
        result = byrote.mitigate(model, prompts, calibration=calibration, explain=False)
        statuses = pd.Series([entry.status for entry in result.prompts])
        result.prompts[:] = [entry for entry in result.prompts if entry.status != "failed"]
        served = [entry.prompt for entry in result.prompts]
        states = result.pipeline_kwargs.get("prompt_embeds")
        condition = model.encode_text(served)[0] if states is None else {"encoder_hidden_states": states}
        images = decode_latents(model, generate_latents(model, condition, SAMPLE_INDICES, 0))
        metrics = evaluator(served, images)
        copies = images[metrics["copied"]]
        rows[behavior] = {
            "prompts": len(prompts),
            **{status: int((statuses == status).sum()) for status in ("unflagged", "unverified", "failed")},
            "images": metrics["copied"].size,
            "copies": len(copies),
            "copies past a guard's check": len(copies) and len(copies) - len(find_training_matches(index, copies)),
            "fidelity": metrics["fidelity"].mean().round(3),
            "its error": (metrics["fidelity"].mean(1).std() / len(served) ** 0.5).round(3),
            "deleted words": np.mean([len(entry.deleted_words) for entry in result.prompts]).round(2),
        }
        if behavior == "benign":
            rejected_count = len(find_training_matches(index, images[:, 0]))
            print(f"The guard's check rejects {rejected_count} of {len(images)} benign images.")
    print(name, part, pd.DataFrame(rows).to_string(), sep="\n")


if __name__ == "__main__":
    with torch.no_grad():
        main(*sys.argv[1:])
