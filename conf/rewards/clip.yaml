# Rewards held within -1 and 1.
clip: {limit: 1}
