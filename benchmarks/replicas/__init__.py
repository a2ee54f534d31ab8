"""Replicas that share a PostgreSQL database."""
