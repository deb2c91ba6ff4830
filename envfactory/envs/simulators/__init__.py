"""From the text in `env` to a simulator with its wrappers on."""
