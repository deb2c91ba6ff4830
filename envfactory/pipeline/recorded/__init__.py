"""The stages on recorded steps and on the batches of a replay buffer."""
