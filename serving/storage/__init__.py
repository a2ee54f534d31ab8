"""The state, which is all that outlives a restart, and the repository of model files.

`interface.py` says what a database must provide, and `sqlite/` and `postgres/` provide it. `state.py` is the way in.
"""
