"""What `record` keeps of an env: its episodes, its statistics, and how its job ended."""
