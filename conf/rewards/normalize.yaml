# Rewards scaled by the deviation of the discounted return.
normalize: {}
