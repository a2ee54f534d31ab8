"""Decoders that were trained elsewhere, as they are served. `publish/pretrained` reads them from checkpoints.

The codec makes a prompt from token ids that were fixed at publish, and sends it at the end of the batch's `tokens`. The
trie numbers each level's tokens by codes. The head stores the logits of those alone, and one more column with the
log-sum-exp of the rest of the vocabulary, so the beam's step is the same as for our own decoder.

The prompt's keys and values are held once for each request, and those of its fixed start once in the file. Beams and
the heads that share a key are the rows of one product against them. Each beam attends to its own few tokens apart, and
the two are merged by their log-sum-exp.
"""
