"""Stages that act on one simulator as it steps."""
