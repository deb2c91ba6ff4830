# Random legal actions.
type: random
