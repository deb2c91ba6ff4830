# The last 4 frames, gray, 84 by 84.
grayscale: {}
resize: {shape: [84, 84]}
frame_stack: {}
