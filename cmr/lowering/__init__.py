"""The one pass from a logical plan to the stages of a job."""
