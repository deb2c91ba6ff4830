"""From experiment names, YAML files, mappings and overrides to a checked `Config`."""
