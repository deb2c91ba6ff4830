"""Experiments on envs: learners, runs, sweeps and their reports."""
