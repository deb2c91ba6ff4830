"""What is derived from the declarations of stages, learners and settings."""
