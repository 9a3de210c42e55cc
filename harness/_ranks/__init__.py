"""Child processes: the pool of ranks, and the watchdog that ends a process which hangs."""
