"""`backend=async`: a block of envs in each of several processes."""
