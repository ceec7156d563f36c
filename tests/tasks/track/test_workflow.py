"""Tracking of curvature and magnitude along a sampling trajectory."""

import numpy as np
import pytest

import byrote
from tests.mixtures import Mixture, make_prompts

BENIGN_PROMPTS = make_prompts("wide", 199)


def test_memorized_prompt_exceeds_the_band_and_tracks_are_independent(tmp_path):
    model = Mixture(32)
    result = byrote.track(model, ["copy 0", "other 0"], BENIGN_PROMPTS, steps=20, out=tmp_path)
    memorized = result.prompts[0]
    late_steps = slice(5, None)
    assert result.steps[0] == 100 and result.steps == sorted(result.steps, reverse=True) and len(result.steps) == 10
    assert all(np.greater(memorized.curvature, result.benign.curvature.high)[late_steps])
    unbatched = byrote.track(model, "other 0", BENIGN_PROMPTS, steps=20).prompts[0]
    assert unbatched.curvature == pytest.approx(result.prompts[1].curvature, abs=1e-4)
    assert byrote.read_result(tmp_path) == result
