"""Learners, and the one way in which all of them are scored."""

from envfactory.learners import ars, random, sb3
from envfactory.learners.base import Learner, Turn, read_learner

__all__ = ["Learner", "Turn", "ars", "random", "read_learner", "sb3"]
