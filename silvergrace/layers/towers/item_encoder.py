"""What turns an item into its Semantic ID and its retrieval vector. A new catalog needs it; a request does not."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from silvergrace.layers.codec.strings import StringTable
from silvergrace.layers.dataclass_layer import dataclass_layer


@dataclass_layer
class AttributeSpace(nn.Module):
    """How an item's cells in the columns `names` make a vector: as a sum of `vectors` (float16).

    The first rows are those of the `keys`, which are values after their column's place and "=". The rest are those of
    the `knots` (float64), of which each column has its `knot_counts`. A number is shared between the knots on either
    side of it. `estimator` turns the sum into the events' vector of an item that has none, and is otherwise empty.
    """

    names: list[str]
    keys: StringTable
    knots: Tensor
    knot_counts: list[int]
    vectors: Tensor
    estimator: Tensor
    kinds: dict[str, str] = {}  # noqa: RUF012 - of the columns whose `keys` are normal forms


@dataclass_layer
class ContentSpace(nn.Module):
    """How content vectors of `width` dimensions are made. `source` is one of:

    - "tfidf": the sum of the `vectors` (float16) of the text's terms, which are the `keys`;
    - "model": the sentence-transformers `model` at its hub `revision`, applied to the text after the `prompt`. It must
      give the unit vector `probe` for a fixed text, unless that is empty;
    - "embedding": the item's own;
    - "events": the row of `vectors` for the item's id among the `keys`, and zeros for a new item.

    With `attributes`, their vector follows in further dimensions, and counts as much.
    """

    source: str
    width: int
    model: str
    keys: StringTable
    vectors: Tensor
    revision: str = ""
    prompt: str | None = None
    probe: Tensor = torch.zeros(0)
    attributes: AttributeSpace | None = None

    def columns(self) -> list[str]:
        return [] if self.attributes is None else self.attributes.names


class ItemTower(nn.Module):
    """Id embedding + projected content + token embeddings, normalised. `known` items have an id embedding."""

    def __init__(self, known: int, content_width: int, codes: list[int], width: int) -> None:
        super().__init__()
        self.known = known
        self.content_width = content_width
        self.codes = codes
        self.width = width
        self.ids = nn.Parameter(0.02 * torch.randn(known, width))
        self.tokens = nn.Parameter(0.02 * torch.randn(sum(codes), width))
        self.content = nn.Linear(content_width, width, bias=False)
        nn.init.orthogonal_(self.content.weight)  # items start as close to each other as their content is

    def forward(self, rows: Tensor, content: Tensor, tokens: Tensor) -> Tensor:
        """Vectors [N, D], from rows [N] of `ids` (-1 for none), content [N, content width] and tokens [N, L]."""
        x = F.embedding(rows.clamp(min=0), self.ids) * (rows >= 0).unsqueeze(1) + self.content(content)
        first = 0
        for level, count in enumerate(self.codes):
            x = x + F.embedding(tokens[:, level] + first, self.tokens)
            first += count
        return F.normalize(x, dim=1)


@dataclass_layer
class ItemEncoder(nn.Module):
    """The content space, the item tower and the codebooks, which together place an item.

    `ids` names the rows of the tower's id embedding. `codebooks` turn content into the tower's tokens, and
    `sid_codebooks` turn the tower's vectors into SIDs. Each holds the levels' centroids one after another. They have no
    rows where the catalog brought its own SIDs, which are then the tokens too. If the SIDs are `hierarchical`, each
    level has centroids for every node of the full tree above it, in the order of the nodes' prefixes.
    """

    content: ContentSpace
    codebooks: Tensor
    ids: StringTable
    tower: ItemTower | None  # None beside a user's encoder, where an item's vector is its embedding
    sid_codebooks: Tensor
    hierarchical: bool
