"""The processes that serve the inference port. They speak HTTP and JSON, run the fast codec, and import no torch."""
