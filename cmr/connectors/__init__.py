"""Sources and sinks: everything that a job reads or writes outside itself."""
