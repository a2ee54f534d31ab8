"""Builders of the layers that index a catalog. A publish and an upsert share them."""
