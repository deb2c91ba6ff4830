# One float32 vector.
flatten: {}
