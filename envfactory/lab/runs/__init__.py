"""One run: a learner on an env, its score, and the directory that keeps them."""
