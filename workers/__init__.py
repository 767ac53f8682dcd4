"""Programs that boot a worker on each kind of host."""
