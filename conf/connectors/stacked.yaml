# The last 4 observations, flattened.
flatten: {}
frame_stack: {}
