"""Items before they are indexed: their checked form, and their encoding by a model's frozen weights."""
