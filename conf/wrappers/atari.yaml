# SB3's Atari wrappers. The env must neither skip nor stick by itself.
noop_reset: {}
max_and_skip: {}
episodic_life: {}
fire_reset: {}
