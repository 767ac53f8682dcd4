"""Cloud MapReduce: batch jobs over S3 with no master and no cluster."""
