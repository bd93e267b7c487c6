"""`soar bench`. It uses the runtime alone."""
