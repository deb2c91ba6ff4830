# The last 4 observations, each flattened, as the rows of a matrix.
flatten: {}
frame_stack: {}
