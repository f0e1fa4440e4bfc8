"""Tasks, receipts and resume."""
