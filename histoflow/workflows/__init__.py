"""The public functions, one per command.

Their modules import torch and mlflow inside the function, so that `--help` and plain mistakes are answered at once.
"""
