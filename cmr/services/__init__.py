"""Queues, ledger and store: three small interfaces, embedded and on AWS."""
