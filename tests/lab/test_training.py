"""The lab's transformer, its training, its data and its experiments."""

import gzip
import hashlib
import http.server
import subprocess
import sys
import threading
import time
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats
from torch import nn

import byrote
from benchmarks.datasets import FASHION_DIRECTORY
from byrote.diffusion import NetworkDenoiser, Schedule, item_losses
from byrote.lab import (
    Architecture,
    BeliefPropagation,
    Grammar,
    Memorizer,
    Recipe,
    Training,
    Transformer,
    fashion_mnist,
    one_hot,
    sample_sequences,
    sample_split,
    settings,
    u_turn,
)
from byrote.lab.trained_experiments import FashionExperiment
from byrote.lab.training import make_log_spaced_steps
from byrote.runtime.cache import ChunkCache
from tests.paths import STORED

GRAMMAR = Grammar.random(3, 2, 2)
TRAIN = GRAMMAR.sample(64, np.random.default_rng(0))
SMALL_ARCHITECTURE = Architecture(4, 3, layers=1, heads=2, width=16, feedforward=32)
TINY_SETTINGS = {
    "n_train": 32,
    "n_holdout": 32,
    "n_samples": 100,
    "n_fair": 500,
    "layers": 1,
    "width": 32,
    "feedforward": 64,
}


def have_same_weights(first, second):
    return all(np.array_equal(array, second.to_arrays()[name]) for name, array in first.to_arrays().items())


def test_block_matches_the_torch_encoder_layer():
    block = Transformer(SMALL_ARCHITECTURE).network.blocks[0]
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True, norm_first=True)
    layer.norm1, layer.self_attn.out_proj = block.project[0], block.merge
    layer.self_attn.in_proj_weight, layer.self_attn.in_proj_bias = block.project[1].weight, block.project[1].bias
    layer.norm2, layer.linear1, _, layer.linear2 = block.feed
    hidden = torch.randn(5, 4, 16, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(block(hidden), layer(hidden))


def test_training_approaches_belief_propagation(tmp_path, rng):
    training = Training(
        Transformer(SMALL_ARCHITECTURE), GRAMMAR.sample(2000, rng), tmp_path, Recipe(64, 1e-2, average=True)
    )
    x = one_hot(GRAMMAR.sample(2000, rng), 3)
    early, late, exact = (
        float(item_losses(model, x, [100]).mean())
        for model in (*training.checkpoints([1, 600]), BeliefPropagation(GRAMMAR))
    )
    assert exact < late < exact + 0.1 * (early - exact)


@pytest.mark.parametrize("recipe", [Recipe(), Recipe(16, 1e-2, average=True, focus=True)], ids=["full", "mini"])
def test_resumed_training_matches_uninterrupted_training(tmp_path, monkeypatch, recipe):
    def create_training(name):
        return Training(Transformer(SMALL_ARCHITECTURE), TRAIN, tmp_path / name, recipe)

    def interrupt_at_step_13(stage, step, last):
        if step == 13:
            raise KeyboardInterrupt

    expected = list(create_training("uninterrupted").checkpoints([5, 20]))
    monkeypatch.setattr("byrote.lab.training._SAVE_INTERVAL_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        list(create_training("interrupted").checkpoints([5, 20], interrupt_at_step_13))
    trained_steps = []
    resumed = list(
        create_training("interrupted").checkpoints([5, 20], lambda stage, step, last: trained_steps.append(step))
    )
    assert trained_steps == list(range(14, 21))
    assert all(map(have_same_weights, expected, resumed))
    create_training("interrupted").get_checkpoint_path(5).write_bytes(b"half")
    assert all(map(have_same_weights, expected, create_training("interrupted").checkpoints([5, 20])))


def test_microbatches_accumulate_the_full_batch_gradient(tmp_path):
    full_batch, microbatched = Transformer(SMALL_ARCHITECTURE), Transformer(SMALL_ARCHITECTURE)
    microbatched.batch_size = 10
    for model in (full_batch, microbatched):
        Training(model, TRAIN, tmp_path).run_step()
    torch.testing.assert_close(*([p.grad for p in model.network.parameters()] for model in (full_batch, microbatched)))


def test_different_data_or_settings_use_different_run_directories(tmp_path):
    default_arguments = {"model": Transformer(SMALL_ARCHITECTURE), "train": TRAIN, "folder": tmp_path}
    changes = (
        {},
        {"train": TRAIN[1:]},
        {"seed": 1},
        {"recipe": Recipe(8)},
        {"model": Transformer(replace(SMALL_ARCHITECTURE, heads=4))},
    )
    assert len({Training(**default_arguments | change).folder for change in changes}) == len(changes)


def test_divergence_and_invalid_checkpoints_raise_input_errors(tmp_path):
    with pytest.raises(byrote.InputError, match="diverged"):
        list(Training(Transformer(SMALL_ARCHITECTURE), TRAIN, tmp_path, Recipe(None, 1e30)).checkpoints([5]))
    ChunkCache(tmp_path).save("other", {"weight": np.zeros(3)})
    with pytest.raises(byrote.InputError, match="not a whole checkpoint"):
        Transformer.load(tmp_path / "other.safetensors")


def test_version_1_checkpoint_reproduces_its_stored_output():
    stored = ChunkCache(STORED)
    model, example = Transformer.load(STORED / "lab-checkpoint-v1.safetensors"), stored.load("lab-output-v1")
    z, t, logits = (torch.from_numpy(example[name]) for name in ("z", "t", "logits"))
    torch.testing.assert_close(model(z, t).logits, logits, atol=1e-4, rtol=1e-4)


def test_checkpoints_are_log_spaced():
    assert (make_log_spaced_steps(10, 1000, 3), make_log_spaced_steps(1, 3, 9), make_log_spaced_steps(10, 5, 4)) == (
        [10, 100, 1000],
        [1, 2, 3],
        [5],
    )


def test_quick_sampler_is_unbiased_and_a_four_step_sampler_is_biased(rng):
    grammar = Grammar.random(seed=7)
    unbiased = grammar.log_likelihood(grammar.sample(50_000, rng))
    quick_preset, four_steps = (
        grammar.log_likelihood(sample_sequences(BeliefPropagation(grammar), 4000, steps, batch_size=4000))
        for steps in (settings.GRAMMAR["quick"].sampler_steps, 4)
    )
    assert np.isinf(quick_preset).mean() < 0.001
    assert stats.ks_2samp(quick_preset, unbiased).pvalue > 0.01 > stats.ks_2samp(four_steps, unbiased).pvalue


def test_diagnostics_distinguish_a_memorizer_from_the_exact_denoiser(rng):
    grammar = Grammar.random()
    train, holdout, other_train = np.split(grammar.sample(600, rng), 3)
    exact, memorizer = BeliefPropagation(grammar), Memorizer(train, 6)
    assert u_turn(memorizer, train) > u_turn(exact, train) > u_turn(memorizer, holdout) + 0.3
    assert u_turn(memorizer, train, steps=6) > u_turn(exact, train, steps=6) > u_turn(memorizer, holdout, steps=6) + 0.3
    kl_at_0, kl_at_1, kl_at_4 = (
        sample_split(Memorizer(train, 6, epsilon), Memorizer(other_train, 6, epsilon), holdout) for epsilon in (0, 1, 4)
    )
    assert kl_at_0 == pytest.approx(0, abs=1e-6)
    assert 1e-4 < kl_at_1 < kl_at_4


def test_sample_split_equals_the_kl_of_the_posteriors():
    def make_constant_denoiser(*probabilities):
        logits = torch.tensor(probabilities).log()
        return NetworkDenoiser(lambda z, t: logits.expand_as(z), Schedule.linear(), (4, 3), "logits")

    p, q = (0.5, 0.5, 0), (0.2, 0.3, 0.5)
    assert sample_split(make_constant_denoiser(*p), make_constant_denoiser(*q), TRAIN, batch_size=10) == pytest.approx(
        stats.entropy(p, q)
    )


def test_images_are_quantized_and_flattened_by_patch(rng):
    images = rng.integers(256, size=(3, 28, 28), dtype=np.uint8)
    levels = np.asarray(Image.fromarray(images[1]).resize((20, 20), Image.Resampling.BILINEAR)) / 256 * 6 // 1
    unpatched, patched = (fashion_mnist.as_sequences(images, patch=patch) for patch in (1, 4))
    assert np.array_equal(unpatched[1], levels.ravel())
    assert np.array_equal(patched[1, 16:32], levels[:4, 4:8].ravel())
    assert np.array_equal(fashion_mnist.convert_to_images(patched, patch=4)[1], levels * 51)


@pytest.fixture
def mirror(tmp_path, monkeypatch, rng):
    """Serve a mock dataset file on localhost, and patch the expected checksum to match it."""
    content = bytes(16) + rng.bytes(5 * 784)
    directory = tmp_path / "served"
    directory.mkdir()
    (directory / "images.gz").write_bytes(gzip.compress(content))
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=directory)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("BYROTE_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(fashion_mnist, "BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(fashion_mnist, "DEBIAN_DIRECTORY", tmp_path / "absent")
        monkeypatch.setattr(fashion_mnist, "SHA256", {"images": hashlib.sha256(content).hexdigest()})
        yield directory / "images.gz"
        server.shutdown()


def test_download_is_verified_and_cached(mirror):
    valid_content = mirror.read_bytes()
    for invalid_content, cause in ((gzip.compress(b"other"), "checksum"), (valid_content[:100], "cannot be read")):
        mirror.write_bytes(invalid_content)
        with pytest.raises(byrote.InputError, match=cause):
            fashion_mnist.fashion_pictures()
    mirror.unlink()
    with pytest.raises(byrote.InputError, match="cannot be downloaded"):
        fashion_mnist.fashion_pictures()
    mirror.write_bytes(valid_content)
    images = fashion_mnist.fashion_pictures()
    mirror.unlink()
    assert images.shape == (5, 28, 28)
    assert np.array_equal(fashion_mnist.fashion_pictures(), images)


def test_data_directory_may_be_decompressed_or_in_torchvision_layout(mirror, tmp_path):
    (tmp_path / "FashionMNIST/raw").mkdir(parents=True)
    (tmp_path / "FashionMNIST/raw/images").write_bytes(gzip.decompress(mirror.read_bytes()))
    assert np.array_equal(*map(fashion_mnist.fashion_pictures, (tmp_path, mirror.parent)))
    with pytest.raises(byrote.InputError, match=r"has no images\.gz"):
        fashion_mnist.fashion_pictures(tmp_path / "cache")


def test_fashion_experiment_uses_disjoint_data_and_writes_its_report(fashion, tmp_path):
    config = settings.choose_settings(
        settings.FASHION, "quick", TINY_SETTINGS | {"steps": 30, "first_step": 10, "points": 2, "side": 8}
    )
    experiment = FashionExperiment(replace(config, n_symbols=256), 0, FASHION_DIRECTORY)
    rows = np.concatenate([*experiment.get_run_data(0), *experiment.get_run_data(1)[:2]])
    assert len(np.unique(rows, axis=0)) == len(rows) == 4 * 32 + 500
    result = FashionExperiment(config, 0, FASHION_DIRECTORY).run(None)
    byrote.save_result(result, tmp_path)
    assert byrote.read_result(tmp_path) == result
    page = (tmp_path / "report.html").read_text()
    assert "patch of 4 x 4" in page
    assert result.runs[0].points[-1].sample_pictures[0] in page
    with pytest.raises(byrote.InputError, match="Fashion-MNIST has 70,000"):
        byrote.lab.fashion(data=FASHION_DIRECTORY, runs=100)


def test_killed_grammar_command_resumes_to_the_same_result(tmp_path):
    overrides = TINY_SETTINGS | {"steps": 400, "first_step": 4, "points": 3, "learning_rate": 0.01, "depth": 3}
    options = [f"--{name.replace('_', '-')}={value}" for name, value in overrides.items()]
    command = [sys.executable, "-m", "byrote", "lab", "grammar", "--out", tmp_path, *options]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None and not any(tmp_path.glob("*/step-40.safetensors")):
            time.sleep(0.02)
        process.kill()
    assert not (tmp_path / "result.json").exists()
    stdout = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    result = byrote.read_result(tmp_path)
    assert result == byrote.lab.grammar(**overrides)
    assert stdout.startswith("This will take about")
    for run in result.runs:
        first, middle, last = run.points
        assert last.train_loss.at_100 < first.train_loss.at_100
        assert last.train_loss.at_100 < last.test_loss.at_100 > run.floor_loss.at_100
        assert (first.collapsed, last.collapsed) == (True, False)
        assert last.u_turn.train > last.u_turn.holdout
        assert last.split_kl > middle.split_kl


def test_paper_presets_match_the_published_settings():
    for config, runs, n_train in (
        (settings.GRAMMAR["paper"], 30, 4096),
        (settings.FASHION["paper"], 12, 1024),
    ):
        assert (config.runs, config.n_train, config.batch_size, config.sampler_steps) == (runs, n_train, None, 500)
        assert (config.layers, config.heads, config.width, config.feedforward) == (8, 4, 512, 1024)
        assert (config.generations, config.n_samples, config.average, config.focus) == (5, 20_000, False, False)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_gpu_training_matches_cpu_training(tmp_path):
    x = one_hot(TRAIN, 3)
    trainings = (
        Training(Transformer(SMALL_ARCHITECTURE, device=device), TRAIN, tmp_path / device, Recipe(16, 1e-2))
        for device in ("cpu", "cuda")
    )
    losses = [item_losses(next(training.checkpoints([20])), x, [100]) for training in trainings]
    torch.testing.assert_close(*losses, atol=1e-3, rtol=1e-3)
