"""Datasets of Python records, and MapReduce over them."""
