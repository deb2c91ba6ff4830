"""What release 0.1.0 answered, call by call. `record.py` wrote it down, and every later version is held to it."""
