"""Output files that survive a crash or a full disk, and are never overwritten by accident."""
