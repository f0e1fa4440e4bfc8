"""Write a dataset as another trainer reads it: one file for each format."""
