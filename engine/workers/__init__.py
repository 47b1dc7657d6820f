"""Child processes: `worker` starts, calls, times and ends one, and `child` is what runs inside it."""
