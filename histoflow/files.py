"""Writes that a crash cannot leave half done, and digests of settings."""

import errno
import hashlib
import json
import os
import shutil
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary name beside `path`, which becomes `path` once it is written and on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{digest_of(path.name)}.{uuid.uuid4().hex[:12]}.partial")
    try:
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    except Exception as error:
        if _is_disk_full(error):
            raise OSError(errno.ENOSPC, "The disk is full", str(path)) from error
        raise
    finally:
        temporary.unlink(missing_ok=True)


def _is_disk_full(error: BaseException | None) -> bool:
    """safetensors, torch and h5py each wrap the system's error in a class of their own."""
    causes = os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT)
    return error is not None and (any(cause in str(error) for cause in causes) or _is_disk_full(error.__context__))


def remove_abandoned_writes(folder: Path) -> None:
    """Clear what killed processes left. A recent file may be another process's write in progress."""
    for file in folder.glob(".*.partial"):
        with suppress(FileNotFoundError):
            if time.time() - file.stat().st_mtime > 3600:
                file.unlink()


def replace_files(out: Path, earlier: Iterable[str], folder: Path) -> None:
    """Copy the folder's files to `out`. Those of an earlier job go first, so that none passes for this one's."""
    for name in earlier:
        (out / name).unlink(missing_ok=True)
    for written in folder.iterdir():
        with atomic_write(out / written.name) as temporary:
            shutil.copyfile(written, temporary)


def write_json(path: Path, content: Any) -> None:
    with atomic_write(path) as temporary:
        temporary.write_text(json.dumps(content, indent=2, allow_nan=False), encoding="utf-8")


def digest_of(content: Any) -> str:
    """A short name for anything that JSON can hold."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]
