"""k-means, flat and hierarchical, and the Semantic IDs that it makes."""
