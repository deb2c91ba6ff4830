"""Our envs inside other libraries' trainers."""
