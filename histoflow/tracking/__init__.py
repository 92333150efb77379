"""The only code that imports mlflow: runs, the served model, versions and promotion."""
