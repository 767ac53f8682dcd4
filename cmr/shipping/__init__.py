"""How a user's functions, and the modules they need, reach a worker."""
