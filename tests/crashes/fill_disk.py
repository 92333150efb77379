"""Run inside a small file system: each command meets a full disk with less and less room, and then gets room again."""

import io
import json
import os
import shutil
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

from histoflow.cli import main


def attempt(arguments):
    with redirect_stderr(io.StringIO()) as said, redirect_stdout(io.StringIO()) as output:
        try:
            main([*arguments, "--json"])
        except SystemExit:
            return {"error": said.getvalue().splitlines()[-1]}
    return json.loads(output.getvalue())


def with_room(kilobytes, arguments):
    with Path("ballast").open("wb") as ballast:
        os.posix_fallocate(ballast.fileno(), 0, shutil.disk_usage(".").free - 1024 * kilobytes)
    try:
        return attempt(arguments)
    finally:
        Path("ballast").unlink()


if __name__ == "__main__":
    plan = json.loads(sys.argv[1])
    print(json.dumps([[*(with_room(room, words) for room in rooms), attempt(words)] for words, rooms in plan]))
