"""The layers of the exported module. Each owns its buffers, and keeps its constructor's arguments as attributes.

TorchScript has no recursion and no Unicode normalisation, and its strings are UTF-8 bytes. It reads
`x.view(torch.int32)` as `x.view(3)`, and `torch.tensor` rounds Python floats to float32 whatever the dtype.
"""
