"""One shard's part in answering for a whole set, and the merging of the parts."""
