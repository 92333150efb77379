"""The training loop and the Optuna search."""
