"""The commands that examine a model: `soar bench`, `soar explain` and `soar verify`."""
