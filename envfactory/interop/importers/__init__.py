"""Other libraries' configs as our experiments."""
