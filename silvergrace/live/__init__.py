"""Changes to a loaded model's catalog: pauses, upserts and deletes.

edit       An upsert or a delete. `edits.py` has the rules by which edits merge with a version's table.
published  What the model's file holds.
feed       An upsert of numbers alone, such as bids, which is kept by column and written in place.
fresh      An item that is served from an upsert, and not as it was published. Such items lie in fresh segments.
joined     The published segment and the fresh ones together: `JoinedIndex`, and the pipeline that searches it.
"""
