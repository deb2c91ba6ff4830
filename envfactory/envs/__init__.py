"""Ids to simulators, the backends that step them, and the adapters that attach a pipeline."""
