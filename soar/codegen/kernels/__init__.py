"""Each kernel's template, beside the code that chooses its tiles and emits it."""
