"""The cmr command."""
