"""Learners, and the one way in which all of them are scored."""

from envfactory.learners import ars, ppo, random
from envfactory.learners.base import Learner, read_learner

__all__ = ["Learner", "ars", "ppo", "random", "read_learner"]
