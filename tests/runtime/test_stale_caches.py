"""A rerun does not reuse results that were cached before the model's code changed."""

import sys

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import byrote
from tests.mixtures import Mixture, make_prompts

NETWORK_MODULE = """
import torch
from byrote.diffusion import NetworkDenoiser, Schedule
from tests.runtime.test_stale_caches import SETTINGS

class Network(torch.nn.Linear):
    def forward(self, z, t):
        SETTINGS["largest_batch"] = max(SETTINGS["largest_batch"], len(z))
        return super().forward(z) * torch.where(t[:, None] > 15, SETTINGS["gain"], {gain})

def build():
    return NetworkDenoiser(Network(4, 4), Schedule.linear(20, 0.002, 0.6), (4,), "sample")
"""
SETTINGS = {}


@pytest.mark.parametrize("change", ["module", "imported module"])
def test_sweep_recomputes_after_user_code_changes(tmp_path, monkeypatch, rng, change):
    def run_sweep(gain, out):
        (tmp_path / "user_network.py").write_text(NETWORK_MODULE.format(gain=gain))
        sys.modules.pop("user_network", None)
        SETTINGS["largest_batch"] = 0
        return byrote.sweep("run", train, holdout, base="user_network:build", samples=50, out=out)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setitem(sys.modules, "tests.runtime.test_stale_caches", sys.modules[__name__])
    SETTINGS["gain"], (train, holdout) = 1.0, rng.standard_normal((2, 100, 4), np.float32)
    (tmp_path / "run").mkdir()
    save_file({"weight": torch.eye(4), "bias": torch.zeros(4)}, tmp_path / "run/step-1.safetensors")
    first = run_sweep(1.0, "out")
    assert (run_sweep(1.0, "out"), SETTINGS["largest_batch"]) == (first, 8)  # only its fingerprint was computed
    # The second change acts only at noise levels above those of the losses.
    gain, SETTINGS["gain"] = (0.5, 1.0) if change == "module" else (1.0, 0.1)
    assert first != run_sweep(gain, "out") == run_sweep(gain, None)


def test_track_recomputes_after_the_model_changes(tmp_path):
    def run_track(difference_scale, out):
        return byrote.track(
            Mixture(8, difference_scale=difference_scale), "copy 1", make_prompts("wide", 5), steps=4, out=out
        )

    assert run_track(1, tmp_path) != run_track(2, tmp_path) == run_track(2, None)
