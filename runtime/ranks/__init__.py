"""Runs a model that is split across processes. Rank 0 schedules and samples, and the workers run its steps."""
