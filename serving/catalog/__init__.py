"""The live catalog in the host. The supervisor records each change, and every worker follows it."""
