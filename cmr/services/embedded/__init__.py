"""The services of a workspace that is a folder: SQLite and plain files."""
