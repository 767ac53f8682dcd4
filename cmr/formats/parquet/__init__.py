"""Parquet: our own reading of footers, so that Polars is given only the bytes that it needs."""
