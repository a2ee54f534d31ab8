"""The fast form of the Codec layer: the same integers, without a tensor operation.

`Model.retrieve` and a host's front ends both run it, so it imports no torch, and a layer is only read to make a part.
"""
