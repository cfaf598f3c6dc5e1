"""The running top-k: from priorities to lifetimes."""
