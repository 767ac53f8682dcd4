"""The submitter's side: run a job, wait for it, look at it."""
