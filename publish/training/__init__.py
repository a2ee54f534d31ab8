"""From a catalog and its events to trained layers, item vectors and Semantic IDs. `flow.py` is the map."""
