"""The MLflow store in use, and the working files that go beside it."""

import getpass
import logging
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlparse
from urllib.request import url2pathname

import mlflow
import sqlalchemy
from filelock import FileLock
from mlflow.exceptions import MlflowException
from mlflow.utils.credentials import read_mlflow_creds

from histoflow.errors import HistoflowError, one_line, without_passwords
from histoflow.first_use import make_if_absent

DEFAULT_EXPERIMENT = "histoflow"
_STORE_VARIABLES = ("MLFLOW_REGISTRY_URI", "MLFLOW_EXPERIMENT_ID", "MLFLOW_RUN_ID", "HISTOFLOW_SEARCH_URI")


@dataclass(frozen=True)
class Store:
    uri: str
    home: Path
    """The SQLite file's folder, or the current one when the store is a server."""
    client: mlflow.MlflowClient

    @property
    def is_local(self) -> bool:
        return self.uri.startswith("sqlite:")

    @property
    def scratch(self) -> Path:
        return self.home / ".histoflow"

    @property
    def search_uri(self) -> str:
        """Apart from MLflow's database: the two libraries' migrations break each other."""
        return os.environ.get("HISTOFLOW_SEARCH_URI") or f"sqlite:///{self.home / 'optuna.db'}"

    @property
    def user(self) -> str:
        """The account on the server, or else on this machine."""
        account = read_mlflow_creds().username or urlparse(self.uri).username if self.uri.startswith("http") else None
        return account or getpass.getuser()

    def experiment_id(self) -> str:
        if given := os.environ.get("MLFLOW_EXPERIMENT_ID"):
            return given
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or DEFAULT_EXPERIMENT
        with FileLock(self.scratch / "store.lock"):
            if experiment := self.client.get_experiment_by_name(name):
                self._refuse_if_moved(experiment.artifact_location)
                return experiment.experiment_id
            # MLflow would put the artifacts under the current folder, wherever the database is.
            folder = self.home / "mlruns" / re.sub(r"[^\w-]+", "_", name)
            if self.is_local:
                folder.mkdir(parents=True, exist_ok=True)
            try:
                return self.client.create_experiment(name, folder.as_uri() if self.is_local else None)
            except MlflowException:
                if experiment := self.client.get_experiment_by_name(name):  # a colleague was first
                    return experiment.experiment_id
                raise

    def _refuse_if_moved(self, artifact_location: str) -> None:
        folder = local_path(artifact_location)
        if self.is_local and folder and not folder.exists() and (self.home / "mlruns" / folder.name).exists():
            raise HistoflowError(
                f"{self.home}: this MLflow store was moved from {folder.parent.parent}, where it still looks for its "
                "files; move it back, or make that path a link to it"
            )


@contextmanager
def open_store(*, create: bool = True) -> Iterator[Store]:
    """The store that plain `mlflow` commands in this folder use. Inside, MLflow's errors become one-line ones."""
    logging.getLogger("mlflow").setLevel(logging.ERROR)
    os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
    os.environ["MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT"] = "true"  # it prints the address with its password
    # A minute outlasts a restart of the database; MLflow's own seven tries would be four minutes of silence.
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "5")
    uri, home = mlflow.get_tracking_uri(), Path.cwd()
    try:
        if uri.startswith("sqlite:"):
            url = sqlalchemy.make_url(uri)
            database = Path(url.database or "").absolute()
            uri, home = url.set(database=str(database)).render_as_string(), database.parent
            if not (create or database.exists()):
                raise HistoflowError(
                    f"{database}: no MLflow store here; run in the folder that has it, or set MLFLOW_TRACKING_URI"
                )
            make_if_absent(database, lambda new: mlflow.MlflowClient(new).search_experiments())
        yield Store(uri, home, mlflow.MlflowClient(uri))
    except (MlflowException, sqlalchemy.exc.SQLAlchemyError) as error:
        raise HistoflowError(without_passwords(f"MLflow store {uri}: {one_line(error)}")[:500]) from None


@contextmanager
def using_store(uri: str) -> Iterator[None]:
    """Send everything inside to this store, and nothing to the one that the user has set."""
    before = mlflow.get_tracking_uri() if mlflow.is_tracking_uri_set() else None
    hidden = {name: os.environ.pop(name) for name in _STORE_VARIABLES if name in os.environ}
    mlflow.set_tracking_uri(uri)
    try:
        yield
    finally:
        mlflow.set_tracking_uri(before)  # type: ignore[arg-type]
        os.environ.update(hidden)


@contextmanager
def if_present() -> Iterator[None]:
    """Ends the block quietly if MLflow does not have the thing asked for."""
    try:
        yield
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise


def all_pages(search: Callable[..., Any]) -> Iterator[Any]:
    yield from (page := search())
    while page.token:
        yield from (page := search(page_token=page.token))


def local_path(uri: str) -> Path | None:
    parts = urlparse(uri)
    if parts.scheme == "file":
        return Path(url2pathname(parts.path))
    return Path(uri) if len(parts.scheme) <= 1 else None  # one letter is a Windows drive
