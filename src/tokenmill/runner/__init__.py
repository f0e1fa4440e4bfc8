"""Outputs, the identity of a job, and tasks with receipts, here or on Ray."""
