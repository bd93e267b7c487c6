"""The cache on disk, which holds artifacts compiled on first use, captured graphs and cubins."""
