# Repeat each action for 4 frames, and show the maximum of the last two.
max_and_skip: {}
