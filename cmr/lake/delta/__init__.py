"""Delta tables, through deltalake. Only `location` may be imported without it."""
