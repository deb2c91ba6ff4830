"""Warnings that need real steps. Those that a config alone shows are in `config/advice`."""
