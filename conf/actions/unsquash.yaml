# The policy acts between -1 and 1.
unsquash: {}
