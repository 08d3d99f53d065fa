"""`runyard.Executor`: the side of its caller, and that of its workers."""
