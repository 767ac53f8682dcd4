"""Delta and Iceberg tables. Their libraries keep the logs, and our tasks handle the data files."""
