"""GridBatch: table operators that compile into Cloud MapReduce jobs."""
