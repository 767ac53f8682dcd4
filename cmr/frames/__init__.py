"""Polars frames between steps: their types, their storage, and sorting more than fits."""
