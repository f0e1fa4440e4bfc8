"""Pure transforms, with no I/O."""
