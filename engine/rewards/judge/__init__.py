"""The built-in `judge`: another model says whether a completion meets a rubric."""
