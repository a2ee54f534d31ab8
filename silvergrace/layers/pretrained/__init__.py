"""Decoders that were trained elsewhere, as they are served. `publish/pretrained` reads them from checkpoints."""
