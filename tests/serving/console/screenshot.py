"""Makes the manual's picture from what `silvergrace demo` wrote: `python -m tests.serving.console.screenshot demo`."""

import io
import itertools
import json
import random
import shutil
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from PIL import Image

from silvergrace.publish import build
from tests.serving.console.stage import console_of, expect
from tests.serving.hosts import ROOT, serving

EXPERIMENT = "/experiments/ads/decoder"
ARMS = [
    {"name": "search", "weight": 50, "mode": "ann"},
    {"name": "hybrid", "weight": 25, "mode": "hybrid"},
    {"name": "decoder", "weight": 25, "mode": "generative"},
]
CLICK_RATES = {"search": 0.2, "hybrid": 0.28, "decoder": 0.21}  # made up
METRICS = {"ratios": {"ctr": ["clicks", "impressions"]}, "primary": "ctr"}
SECONDS = 240


def send_traffic(host, requests, done):
    rng = random.Random(0)
    for user in itertools.count():
        if done.wait(rng.expovariate(5)):
            return
        if rng.random() < 0.01:
            host.predict({"k": 0})
        arm = host.predict(rng.choice(requests) | {"user_id": user}).json["arm"]
        seen = rng.randint(3, 7)
        values = {"impressions": seen, "clicks": sum(rng.random() < CLICK_RATES[arm] for _ in range(seen))}
        outcomes = [{"user_id": user, "metric": metric, "value": value} for metric, value in values.items()]
        host.manage("POST", f"{EXPERIMENT}/outcomes", body={"outcomes": outcomes})


@contextmanager
def busy_host(demo, requests):
    with tempfile.TemporaryDirectory() as store, ThreadPoolExecutor() as pool:
        Path(store, "ads").mkdir()
        shutil.copy(demo / "model.pt", Path(store, "ads/1.pt"))
        build(demo / "items.csv", from_model=demo / "model.pt", out=Path(store, "ads/2.pt"), device="cpu")
        with serving(store) as host:
            assert host.manage("PUT", EXPERIMENT, body={"arms": ARMS, **METRICS}).status == 200
            assert host.manage("POST", "/catalog/ads/pause", body={"campaign_ids": ["dune-max"]}).status == 200
            assert host.change("upsert", items=[{"item_id": "ad-0100", "bid": 2.5}]).status == 200
            traffic = pool.submit(send_traffic, host, requests, done := threading.Event())
            try:
                yield host
            finally:
                done.set()
                traffic.result()


def main(demo):
    requests = [json.loads(line) for line in (demo / "requests.jsonl").read_text().splitlines()]
    shown = {"k": 5, "user": {"country": "US", "age": 31}, "history": requests[0]["history"][-2:]}
    with busy_host(demo, requests) as host, console_of(host) as operator:
        time.sleep(SECONDS)
        page = operator.open()
        page.set_viewport_size({"width": 1280, "height": 800})
        operator.run(json.dumps(shown, indent=2))
        operator.search("Campaign", host.manage("GET", "/catalog/ads/items/ad-0100").json["item"]["campaign_id"])
        page.get_by_role("textbox", name="Item id").fill("ad-0100")
        operator.press("Explain")
        expect(page.locator("#explanation")).to_contain_text("ad-0100")
        expect(page.locator(".metric").first).to_be_visible()
        page.mouse.click(0, 0)
        picture = Image.open(io.BytesIO(page.screenshot(full_page=True)))
    picture = picture.convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE, kmeans=1)  # for a small file
    picture.save(ROOT / "docs/console.png", optimize=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
