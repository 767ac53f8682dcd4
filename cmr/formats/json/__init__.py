"""JSON Lines, as Python values and as rows."""
