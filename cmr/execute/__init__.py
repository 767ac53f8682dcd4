"""Physical operators: what a stage's planner decides, and what its tasks run."""
