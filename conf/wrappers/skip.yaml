# Repeat each action for 4 steps.
frame_skip: {}
