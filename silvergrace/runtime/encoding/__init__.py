"""The fast form of the Codec layer: the same integers, without a tensor operation.

`Model.retrieve` and a host's front ends both run it, so it imports no torch, and a layer is only read to make a part.

Its hash index of ids and values takes 24 bytes for each, and a copy of the text. For decoding, ids that are all under
64 bytes also lie on the device in slots of one width: the longest id and a byte, rounded up to 8.
"""
