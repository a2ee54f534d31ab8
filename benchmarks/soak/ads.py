"""The soak's ads, and a plain record of what each change made of them, by which every answer is judged."""

import random
from typing import Any, NamedTuple

import numpy as np

from benchmarks.report import WrongAnswerError
from benchmarks.workloads.ads import CODES
from benchmarks.workloads.vectors import WIDTH

PUBLISHED, ADS, CAMPAIGN = 3000, 4000, 40  # an ad's id is its number, and its campaign's is that modulo `CAMPAIGNS`
CAMPAIGNS = ADS // CAMPAIGN
COUNTRIES = [f"c{number}" for number in range(6)]


class Ads(NamedTuple):
    """Every ad that there may be, as it stands after some change."""

    exists: np.ndarray
    paused: np.ndarray
    campaign_paused: np.ndarray  # by campaign
    least_age: np.ndarray
    barred: np.ndarray  # the country that may not see it
    cents: np.ndarray

    @classmethod
    def published(cls) -> "Ads":
        draw, nobody = np.random.default_rng(0), np.zeros(ADS, bool)
        numbers = [draw.integers(low, high, ADS) for low, high in ((13, 50), (0, len(COUNTRIES)), (1, 10_000))]
        return cls(np.arange(ADS) < PUBLISHED, nobody, nobody[:CAMPAIGNS], *numbers)

    def changed(self, places: list[int], **values: Any) -> "Ads":
        copies = {name: getattr(self, name).copy() for name in values}
        for name, array in copies.items():
            array[places] = values[name]
        return self._replace(**copies)

    def row(self, ad: int) -> dict[str, Any]:
        draw = random.Random(ad)
        return {
            "item_id": str(ad),
            "campaign_id": str(ad % CAMPAIGNS),
            "targeting": f"age >= {self.least_age[ad]} AND country != '{COUNTRIES[self.barred[ad]]}'",
            "price": int(self.cents[ad]) / 100,
            "embedding": [round(draw.gauss(0, 1), 3) for _ in range(WIDTH)],
            "sid": [draw.randrange(codes) for codes in CODES],
        }

    def eligible(self, query: "Query") -> np.ndarray:
        campaigns = np.arange(ADS) % CAMPAIGNS
        passes = self.exists & ~self.paused & ~self.campaign_paused[campaigns] & (self.cents <= query.most_cents)
        passes &= (self.least_age <= query.age) & (self.barred != query.country)
        passes[query.exclude] = False
        return passes if query.campaign is None else passes & (campaigns == query.campaign)


class Query(NamedTuple):
    """A request, in the terms of `Ads`."""

    mode: str
    k: int
    age: int
    country: int
    most_cents: int
    history: list[int]
    exclude: list[int]
    campaign: int | None = None

    @classmethod
    def draw(cls, draw: random.Random) -> "Query":
        mode, k = draw.choice(["ann", "generative", "hybrid"]), draw.choices([5, 100, 1000, 5000], [30, 30, 5, 1])[0]
        ids = [draw.sample(range(ADS), draw.randrange(30)) for _ in range(2)]
        return cls(
            mode, k, draw.randint(13, 60), draw.randrange(len(COUNTRIES)), draw.randrange(12_000), ids[0], ids[1]
        )

    @classmethod
    def probe(cls, draw: random.Random, campaign: int) -> "Query":
        """Asks for more than a campaign has, so the answer is exactly its eligible ads."""
        return cls.draw(draw)._replace(mode="ann", k=2 * CAMPAIGN, exclude=[], campaign=campaign)

    def request(self) -> dict[str, Any]:
        within = "" if self.campaign is None else f" AND campaign_id = '{self.campaign}'"
        return {
            "mode": self.mode,
            "k": self.k,
            "user": {"age": self.age, "country": COUNTRIES[self.country]},
            "filter": f"price <= {self.most_cents / 100}{within}",
            "history": list(map(str, self.history)),
            "exclude": list(map(str, self.exclude)),
        }


def judge(query: Query, ids: list[str], possible: list[Ads]) -> None:
    """Fails unless the answer is right for one of the states that the catalog may have had while it was made."""
    found = np.array(ids, str).astype(int)
    if len(set(ids)) < len(ids):
        raise WrongAnswerError(f"an ad came twice for {query}")
    masks = [ads.eligible(query) for ads in possible]
    if not (fitting := [mask for mask in masks if mask[found].all()]):
        raise WrongAnswerError(f"the ineligible ads {found[~masks[0][found]].tolist()} came for {query}")
    counts = [min(query.k, int(mask.sum())) for mask in fitting]
    if len(ids) not in counts and (query.mode != "generative" or len(ids) > query.k):  # a beam may find fewer
        raise WrongAnswerError(f"{len(ids)} ads came, and not {counts[0]}, for {query}")
