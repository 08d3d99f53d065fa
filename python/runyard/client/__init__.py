"""Submits jobs and functions, and follows their runs. `runyard` exports its names."""
