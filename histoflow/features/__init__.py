"""Backbones, the extraction pipeline and bag files."""
