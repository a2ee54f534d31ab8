"""A model in any process that follows the pauses and edits in a host's state, and never writes there."""
