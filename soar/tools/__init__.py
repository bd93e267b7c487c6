"""The commands that examine a model or the cache: `soar bench`, `explain`, `verify` and `cache`."""
