"""Each operator, and how it compiles into stages."""
