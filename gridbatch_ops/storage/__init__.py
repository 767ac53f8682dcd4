"""Stored tables: Parquet files under a versioned manifest."""
