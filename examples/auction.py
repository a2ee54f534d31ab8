"""python auction.py URL REQUESTS.jsonl: a second-price auction with budgets and a frequency cap.

Run `silvergrace serve demo/model.pt`, and give http://127.0.0.1:8080/predictions/model and demo/requests.jsonl.
It prints each sale as a line of JSON. Money is in cents.
"""

import json
import sys
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any
from urllib.request import Request, urlopen

BUDGET = 400  # of each campaign
FREQUENCY_CAP = 2  # times that one user may see one advertiser
RESERVE = 20  # the least price
VISITS = 12  # of each user


def retrieve(url: str, request: dict[str, Any]) -> dict[str, Any]:
    with urlopen(Request(url, json.dumps(request).encode(), {"Content-Type": "application/json"})) as reply:
        return json.load(reply)


def main(url: str, requests: list[dict[str, Any]]) -> None:
    spent, seen = Counter[str](), defaultdict[str, Counter[str]](Counter)
    for request in requests * VISITS:
        shown = seen[request["user_id"]]
        auction = {
            "k": 20,
            "fields": ["bid", "relevance", "campaign_id", "advertiser_id"],
            "exclude_campaigns": [campaign for campaign, cents in spent.items() if BUDGET - cents < RESERVE],
            "exclude_advertisers": [advertiser for advertiser, count in shown.items() if count >= FREQUENCY_CAP],
        }
        response = retrieve(url, request | auction)
        ads = [dict(zip(["id", *response["fields"]], ad)) for ad in zip(response["ids"], *response["fields"].values())]
        for ad in ads:  # a campaign bids no more than it has left
            ad["cents"] = max(min(round(100 * ad["bid"]), BUDGET - spent[ad["campaign_id"]]), RESERVE)
        if not ads:
            continue
        winner, *others = sorted(ads, key=lambda ad: -ad["cents"] * ad["relevance"])
        # The winner pays the least bid that would have beaten another advertiser's best.
        rivals = [ad["cents"] * ad["relevance"] for ad in others if ad["advertiser_id"] != winner["advertiser_id"]]
        price = max(round(rivals[0] / winner["relevance"]) if rivals and winner["relevance"] else 0, RESERVE)
        spent[winner["campaign_id"]] += price
        shown[winner["advertiser_id"]] += 1
        print(json.dumps({"user_id": request["user_id"], "price": price} | winner))


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(sys.argv[1], [json.loads(line) for line in Path(sys.argv[2]).read_text().splitlines()])
