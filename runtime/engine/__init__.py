"""The step loop: the scheduler, and the ways in which steps are run."""
