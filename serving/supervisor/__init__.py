"""The host's first process: its children, its versions, and the management and metrics ports."""
