# The declared bounds mapped onto 0 to 1.
rescale: {}
