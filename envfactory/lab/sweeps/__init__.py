"""Many runs: the grid and its checks, launching and resuming."""
