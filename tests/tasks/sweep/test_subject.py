"""The recommendation for a fine-tune without a holdout."""

import numpy as np
import pytest
import torch

import byrote
from byrote.diffusion import Serving
from byrote.errors import InputError
from byrote.features.dinov2 import Dinov2
from tests.mixtures import Mixture

SIZE = 14  # too small for an alignment, which other tests cover


class Replay(Mixture):
    """Generates given images: `by_prompt[text]` for a prompt that has an entry, and `images` for any other."""

    picture_shape, serving = (3, SIZE, SIZE), Serving(1)

    def __init__(self, images, by_prompt=None):
        super().__init__(objective="sample", difference_scale=float(images.mean()) + len(by_prompt or ()))
        self.images, self.by_prompt = images, by_prompt or {}

    def encode(self, pictures):
        return pictures.flatten(1)[:, :6]

    def decode(self, latents):
        return torch.zeros(len(latents), *self.picture_shape)

    def generate_as_served(self, condition, items, seed, serving):
        means = {prompt: self.encode_text([prompt])[0]["mean"][0] for prompt in self.by_prompt}
        images = next((self.by_prompt[text] for text in means if means[text].equal(condition["mean"][0])), self.images)
        return torch.tensor(images[[item % 2**32 % len(images) for item in items]]).permute(0, 3, 1, 2) / 127.5 - 1


@pytest.fixture
def images(scenes, monkeypatch):
    """Images whose features are their mean colors, so that fidelities are known. The first 20 are reddish."""

    def embed(self, thumbnails):
        colors = thumbnails.mean((1, 2))
        return colors / np.linalg.norm(colors, axis=1, keepdims=True)

    monkeypatch.setattr(Dinov2, "__call__", embed)
    return scenes[:, :SIZE, :SIZE]


def tint(images, red):
    return (images * [1, 1 - red, 1 - red]).astype(np.uint8)


def test_the_best_fidelity_before_the_first_copies_is_recommended(images, tmp_path):
    train, unseen = tint(images[:20], 0.5), images[100:200]
    copying = np.concatenate([train[[3] * 20 + [5] * 10], tint(unseen[:70], 0.5)])
    run = {
        1: Replay(unseen),
        2: Replay(tint(unseen, 0.3)),
        3: Replay(tint(unseen, 0.1)),
        4: Replay(copying),
        5: Replay(tint(unseen, 0.5)),
    }
    result = byrote.sweep(run, train, trigger="<b>sks", samples=100, out=tmp_path)
    assert [row.standing for row in result.checkpoints] == ["qualifies", "recommended", "qualifies", "fails", "fails"]
    last, (copies,) = result.checkpoints[4], result.checkpoints[3].subject
    assert last.fidelity > result.checkpoints[1].fidelity and last.copy_rate < 0.05 and "past step 4" in last.why
    assert 0.3 <= copies.copy_rate < 0.35 and [(item.train, item.count) for item in copies.copied_items[:2]] == [
        (3, 20),
        (5, 10),
    ]
    assert last.copy_bound == result.checkpoints[3].copy_bound > 0.3
    html = (tmp_path / "report.html").read_text()
    assert "cannot be known" in html and "&lt;b&gt;sks" in html and copies.pictures[0] in html
    assert byrote.read_result(tmp_path) == result
    byrote.sweep(run, train, trigger="<b>sks", samples=100, out=tmp_path / "shared", shareable=True)
    assert not any(text in (tmp_path / "shared/result.json").read_text() for text in ("sks", "data:image"))


def test_copies_from_the_bare_trigger_alone_fail_a_checkpoint(images):
    train, captions = images[:20], [[f"sks, scene {index}" for index in range(20)]]
    (row,) = byrote.sweep(
        {1: Replay(images[100:200], {"sks": train})}, train, trigger="sks", captions=captions, samples=60
    ).checkpoints
    assert [(metrics.prompts, round(metrics.copy_rate)) for metrics in row.subject] == [("captions", 0), ("trigger", 1)]
    assert row.standing == "fails"


def test_too_few_samples_prove_nothing_and_without_dinov2_the_latest_step_is_recommended(images, monkeypatch):
    run = {step: Replay(images[100 * step : 100 * step + 100]) for step in (1, 2)}
    few = byrote.sweep(run, images[:20], trigger="sks", samples=20)
    assert few.recommended_step is None and "More samples" in few.reason

    def fail_to_download(self, thumbnails):
        raise InputError("offline")

    monkeypatch.setattr(Dinov2, "__call__", fail_to_download)
    offline = byrote.sweep(run, images[:20], trigger="sks", samples=100)
    assert offline.recommended_step == 2 and "could not be downloaded" in offline.notes[0].text


def test_the_lightning_callback_checks_each_step_once_logs_and_stops(images, tmp_path):
    lightning = pytest.importorskip("lightning")
    model = Replay(images[100:200])

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch):
            model.difference_scale = self.global_step
            model.images = images[:20] if self.global_step >= 3 else model.images
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    callback = byrote.MonitorCallback(model, images[:20], every_n_steps=2, trigger="sks", samples=60)
    logger = lightning.pytorch.loggers.CSVLogger(tmp_path)
    trainer = lightning.Trainer(
        max_steps=20,
        accumulate_grad_batches=2,
        callbacks=[callback],
        logger=logger,
        accelerator="cpu",
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(Module(), torch.utils.data.DataLoader(torch.ones(100, 1)))
    assert (trainer.global_step, callback.monitor.recommended_step) == (4, 2)
    assert [row.step for row in callback.monitor.result.checkpoints] == [2, 4]
    assert "byrote/fidelity" in next(tmp_path.rglob("metrics.csv")).read_text()
