"""What a job did and what it cost, from what the workspace recorded."""
