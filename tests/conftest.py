import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from scipy.ndimage import gaussian_filter

import byrote
from benchmarks import datasets
from byrote.cli import main

settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BYROTE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def outside_data():
    directory = Path(__file__).parents[2] / "shared/data"
    if not directory.is_dir():
        pytest.skip("the external data directory ../shared/data does not exist")
    return directory


@pytest.fixture(scope="session")
def fashion():
    if not datasets.FASHION_DIRECTORY.is_dir():
        pytest.skip("Fashion-MNIST is not installed")
    return datasets.read_fashion()


@pytest.fixture(scope="session")
def scenes():
    """300 color images of 32 x 32 pixels, each a smooth random field."""
    fields = gaussian_filter(np.random.default_rng(1).standard_normal((300, 32, 32, 3)), (0, 2.5, 2.5, 0))
    return (128 + 45 * fields / fields.std()).clip(0, 255).astype(np.uint8)


@pytest.fixture(scope="session")
def testbed():
    return byrote.load("testbed", device="cpu")


@pytest.fixture(scope="session")
def testbed_calibration(testbed):
    return byrote.Scanner(testbed).calibration


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """A function that runs the CLI in an empty directory and returns its exit status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def run_cli(*arguments):
        monkeypatch.setattr(sys, "argv", ["byrote", *arguments])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, *capsys.readouterr()

    return run_cli
