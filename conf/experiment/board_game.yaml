# Turn-based games: the board as a vector, beside its action mask.
env: classic/connect_four-v3
connectors:
  flatten: {keys: [observation]}
