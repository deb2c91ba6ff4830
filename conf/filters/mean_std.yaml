# Running standardisation, clipped to 10.
mean_std: {}
