"""Runs stages over rows: episode boundaries, the pipeline file, merging statistics, recorded data."""

from envfactory.pipeline.pipeline import Pipeline, sync

__all__ = ["Pipeline", "sync"]
