"""Makes a trained decoder smaller or faster."""
