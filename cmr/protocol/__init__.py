"""How workers with no master agree on a job's progress. See docs/design.md."""
