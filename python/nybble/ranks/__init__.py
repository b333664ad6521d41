"""The processes that a split model runs in."""
