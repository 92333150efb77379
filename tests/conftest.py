import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from helpers import data
from hypothesis import settings

import histoflow
from histoflow.slides.synthetic import draw_slide, write_slide

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")

for name in ("MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI", "MLFLOW_EXPERIMENT_NAME", "HISTOFLOW_SEARCH_URI"):
    os.environ.pop(name, None)


@pytest.fixture(scope="session")
def empty_database(tmp_path_factory):
    """MLflow takes seconds to make a store, so each test copies this one."""
    from histoflow.tracking.store import open_store

    folder = tmp_path_factory.mktemp("empty")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        with open_store():
            return folder / "mlflow.db"


@pytest.fixture
def client(tmp_path, monkeypatch, empty_database):
    """The test runs in a folder with an empty store; this is MLflow's own client for it."""
    import mlflow

    shutil.copy(empty_database, tmp_path)
    monkeypatch.chdir(tmp_path)
    return mlflow.MlflowClient(f"sqlite:///{tmp_path / 'mlflow.db'}")


@pytest.fixture
def slides(tmp_path):
    """Three small synthetic slides."""
    for number in range(3):
        image = draw_slide(np.random.default_rng(number), 1100, lesion=bool(number % 2))
        write_slide(tmp_path / f"slides/s{number}.svs", image, 0.5)
    return tmp_path / "slides"


@pytest.fixture
def refusal():
    """The one-line message with which a call is refused."""

    def message(function, *arguments, **options):
        with pytest.raises(histoflow.HistoflowError) as caught:
            function(*arguments, **options)
        assert "\n" not in str(caught.value)
        return str(caught.value)

    return message


@pytest.fixture(scope="session")
def mosaics(tmp_path_factory):
    """Sixty slides of real lung tiles in a synthetic arrangement, with a known tumour region. Read only."""
    folder = tmp_path_factory.mktemp("mosaics")
    subprocess.run([sys.executable, data("../tools/make_mosaics.py"), "lung", folder], check=True)
    return folder
