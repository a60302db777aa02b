"""Run a job's stages in child processes, and keep what they make."""
