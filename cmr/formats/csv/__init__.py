"""CSV and TSV: where records end, and what types their fields have."""
