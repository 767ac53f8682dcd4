"""A large shuffle on a large fleet, on a virtual clock."""
