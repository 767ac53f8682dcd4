"""Making, checking and removing AWS resources: the workspace and its cloud workers."""
