# Actions clipped to the env's bounds.
clip: {}
