"""The protocols of stages and of wrappers, and every stage."""

from envfactory.stages.base import Context, Stage, registry
from envfactory.stages.rows import Rows

__all__ = ["Context", "Rows", "Stage", "registry"]
