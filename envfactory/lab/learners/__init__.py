"""Learners, and the one way in which all of them are scored."""

from envfactory.lab.learners import ars, random, sb3
from envfactory.lab.learners.base import Learner, Turn, read_learner

__all__ = ["Learner", "Turn", "ars", "random", "read_learner", "sb3"]
