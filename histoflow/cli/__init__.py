"""The command line and the MLproject entry points, both made from the public functions."""

from histoflow.cli.run import main, run_entry_point

__all__ = ["main", "run_entry_point"]
