"""Remote input: web servers, the Hugging Face hub, and whatever else fsspec reaches."""
