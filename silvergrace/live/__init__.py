"""Changes to a loaded model's catalog: pauses, deletes, and the fresh segment that holds upserted items."""
