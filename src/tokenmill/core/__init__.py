"""What every package uses: errors, hashing, progress, and plain views."""
