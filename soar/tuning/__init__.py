"""Measures tile sizes on this machine's GPU, for `--tune`. `soar.planning.tile_tables` keeps the winners."""
