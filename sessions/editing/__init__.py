"""Starting, changing and forking a run."""
