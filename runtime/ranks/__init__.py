"""Runs a model that is split across processes. Rank 0 leads: it schedules and samples. The others follow its steps."""
