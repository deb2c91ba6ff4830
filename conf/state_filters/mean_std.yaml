# Running standardisation of the global state.
mean_std: {}
