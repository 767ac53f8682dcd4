"""What a table has in common with a LazyFrame. Each verb reads its arguments, and builds a plan."""
