"""The 22 queries of TPC-H, on GridBatch beside Polars."""
