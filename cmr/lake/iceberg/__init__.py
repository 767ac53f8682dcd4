"""Iceberg tables, through PyIceberg. Only `location` may be imported without it."""
