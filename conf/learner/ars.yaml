# Augmented Random Search with a linear policy.
type: ars
