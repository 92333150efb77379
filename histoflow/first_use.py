"""Making a database file when it is first needed."""

from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from histoflow.files import atomic_write


def make_if_absent(database: Path, make: Callable[[str], object]) -> None:
    """Whole or not at all: MLflow's and Optuna's set-ups survive neither a kill nor a second process."""
    if not database.exists():
        with FileLock(database.parent / ".histoflow/store.lock"):
            if not database.exists():
                with atomic_write(database) as temporary:
                    make(f"sqlite:///{temporary}")
