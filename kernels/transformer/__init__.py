"""The operations of a pretrained transformer: norms, activations, rotary positions, attention and the vocabulary."""
