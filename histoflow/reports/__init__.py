"""Plots and result files."""
