"""Tile sizes that were measured rather than derived: those that ship, and those that `--tune` finds."""
