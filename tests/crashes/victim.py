"""Runs in a process of its own, which it kills outright after a given number of calls."""

import os
import signal
import sys
from pathlib import Path

import histoflow


def run(command, options, variables, start, stop_after, folder):
    """Calls into histoflow, MLflow and Optuna are counted from the first call of the function named `start`."""
    os.chdir(folder), os.environ.update(variables)
    calls, packages = 0, tuple(f"{os.sep}{name}{os.sep}" for name in ("histoflow", "mlflow", "optuna"))

    def count(frame, event, _):
        nonlocal calls
        code = frame.f_code
        if event == "call" and (calls or code.co_name == start) and any(p in code.co_filename for p in packages):
            calls += 1
            if calls == stop_after:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.setprofile(count if start else None)
    getattr(histoflow, command)(**options)
    sys.setprofile(None)
    Path("calls.txt").write_text(str(calls))
