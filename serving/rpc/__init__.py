"""The host's child processes, and the one way in which its processes call each other.

The processes use shared memory and sockets that refuse other users, so a full or emptied `TMPDIR` does not stop them.
"""
