"""Circles around shops, and users' places. Both crowd into a few cities, so that a user is near many circles."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

SHARE = 0.1  # of the ads, each with a circle of its own
_CITIES, _SPREAD = 100, 0.15  # and the standard deviation around each, in degrees
_EARTH_KM = 6371.0088


def generate_places(rng: np.random.Generator, count: int) -> np.ndarray:
    """Latitudes and longitudes [count, 2]. The cities' sizes are Zipf-distributed, so the largest has a fifth."""
    cities = np.random.default_rng(0).uniform([25, -125], [50, -70], (_CITIES, 2))
    sizes = 1 / np.arange(1, _CITIES + 1)
    return rng.normal(cities[rng.choice(_CITIES, count, p=sizes / sizes.sum())], _SPREAD).round(5)


class Circles(NamedTuple):
    """The ads that have a circle, with their centres and radii."""

    ads: np.ndarray
    centres: np.ndarray
    km: np.ndarray

    def tests(self, count: int) -> pa.Array:
        """Each of `count` ads' test, or null."""
        circles = zip(self.centres.tolist(), self.km.tolist())
        texts = [f"DISTANCE(location, {north}, {east}) <= {km}" for (north, east), km in circles]
        places = np.full(count, -1)
        places[self.ads] = np.arange(len(self.ads))
        return pa.array(texts, pa.large_string()).take(pa.array(places, mask=places < 0))

    def beyond(self, place: list[float], margin: float) -> np.ndarray:
        """The ads from whose circles the place is more than `margin` km away, by the haversine."""
        (north, east), (norths, easts) = np.radians(place), np.radians(self.centres).T
        half = np.sin((norths - north) / 2) ** 2 + np.cos(north) * np.cos(norths) * np.sin((easts - east) / 2) ** 2
        return self.ads[2 * _EARTH_KM * np.arcsin(np.sqrt(half)) > self.km + margin]


def generate_circles(rng: np.random.Generator, count: int) -> Circles:
    """Circles for a share of `count` ads, with radii from 1 to 80 km."""
    ads = rng.choice(count, int(SHARE * count), replace=False)
    return Circles(ads, generate_places(rng, len(ads)), np.exp(rng.uniform(0, np.log(80), len(ads))).round(1))
