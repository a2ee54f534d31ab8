"""The part of a package that turns text into tensors and back. It stays TorchScript, as torch.export has no text."""

import torch
from torch import Tensor, nn

from silvergrace.errors import InputError
from silvergrace.layers.codec.batch import Stages
from silvergrace.layers.codec.collate import as_vector, collate
from silvergrace.layers.codec.requests import Codec, Encoded
from silvergrace.runtime.executor import graph_widths


class PackageCodec(nn.Module):
    """Encodes requests for a package, and refuses those that its graph was not compiled for and does not check."""

    def __init__(self, codec: Codec, stages: Stages, most_requests: int, device: str, beam: int = 0) -> None:
        """`beam` is the number of candidates that the decoder is sure to reach."""
        super().__init__()
        self.codec = codec
        self.k, self.decode, self.search, self.cap = stages.k, stages.decode, stages.search, stages.cap
        self.most_requests = most_requests
        self.device, self.beam = device, beam
        widths = graph_widths(codec)
        self.widths = [widths.history, widths.features, widths.tokens]

    @torch.jit.export
    def encode(
        self,
        history: list[str],
        user: dict[str, list[str]],
        k: int,
        mode: str,
        time: float,
        filter: str | None = None,
        exclude: list[str] | None = None,
        vector: Tensor | list[float] | None = None,
        cap: dict[str, int] | None = None,
        rank: bool = True,
        candidates: list[str] | None = None,
        fields: list[str] | None = None,
        exclude_campaigns: list[str] | None = None,
        exclude_advertisers: list[str] | None = None,
    ) -> Encoded:
        """Encodes the arguments of `recommend`. All that can be wrong with a request is raised here."""
        if fields is not None:
            raise InputError("field fields: a package gives only ids and scores. Load the .pt file to read fields.")
        request = self.codec(
            history, user, k, mode, time, filter, exclude, as_vector(vector), rank, cap, None, candidates, None,
            exclude_campaigns, exclude_advertisers,
        )  # fmt: skip
        if not request.search and len(request.candidates) > self.beam:
            raise InputError(
                f"field candidates: a package cannot widen its beam, so in 'generative' it scores at most {self.beam}. "
                "Use 'hybrid' or 'ann'."
            )
        if k > self.k:
            raise InputError(f"field k: this package gives at most {self.k} results. Export it with --k {k}.")
        if (request.decode and not self.decode) or (request.search and not self.search):
            raise InputError(f"field mode: this package was exported without '{mode}'. Export it with --mode hybrid.")
        if request.cap > 0 and not self.cap:
            raise InputError("field cap: this package was exported without caps. Export it with --cap.")
        return request

    @torch.jit.export
    def tensors(self, requests: list[Encoded]) -> list[Tensor]:
        """The arguments of the compiled model, on the current device of its kind."""
        if len(requests) < 1 or len(requests) > self.most_requests:
            raise InputError(f"a batch has from 1 to {self.most_requests} requests, not {len(requests)}.")
        return list(collate(requests, self.codec.width, self.widths, torch.device(self.device)))

    @torch.jit.export
    def ids(self, rows: Tensor) -> list[list[str]]:
        """The ids of the rows that the model returns first, without their padding."""
        return [self.codec.ids.read(one[one >= 0]) for one in rows.cpu().unbind(0)]
