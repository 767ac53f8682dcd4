"""The supervisor that takes tasks from the queues, and the processes that run them."""
