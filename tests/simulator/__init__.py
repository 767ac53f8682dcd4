"""The production protocol, worker and task code on services in memory, under seeded faults."""
