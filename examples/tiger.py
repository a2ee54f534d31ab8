"""Trains a small TIGER with plain `transformers`, publishes it beside our towers, and compares the modes.

    python examples/tiger.py beauty --out tiger

The folder has items.parquet and events.parquet, as data/amazon_reviews.py writes them. Each user's last event is kept
for the test. It needs the `decoder` extra, and a GPU for any but a small log.
"""

import argparse
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from sklearn.cluster import KMeans
from sklearn.decomposition import TruncatedSVD
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.preprocessing import normalize
from transformers import T5Config, T5ForConditionalGeneration

import silvergrace

LEVELS, HISTORY, BATCH, BEAM = 4, 20, 1024, 20  # the last level tells apart the items that share the others


def semantic_ids(texts, codes):
    """Each item's token ids, by residual k-means on its text. 0 is padding and 1 is the end of a text."""
    words = TfidfVectorizer(sublinear_tf=True).fit_transform(texts)
    left, levels = normalize(TruncatedSVD(min(128, words.shape[1] - 1), random_state=0).fit_transform(words)), []
    for _ in range(LEVELS - 1):
        clusters = KMeans(codes, n_init=1, random_state=0).fit(left)
        left = left - clusters.cluster_centers_[clusters.labels_]
        levels.append(clusters.labels_)
    seen = Counter()
    levels.append([seen.update([prefix]) or seen[prefix] - 1 for prefix in zip(*levels)])
    return np.stack(levels, 1) + 2 + codes * np.arange(LEVELS)


def prompts_of(histories, sids, device):
    ids = torch.zeros(len(histories), HISTORY * LEVELS, dtype=torch.int64)
    for row, history in zip(ids, histories):
        tokens = sids[history[-HISTORY:]].ravel()
        row[: len(tokens)] = torch.from_numpy(tokens)
    return ids.to(device)


def train(sequences, sids, epochs, device):
    shape = {"d_model": 128, "d_ff": 1024, "num_layers": 4, "num_heads": 6, "d_kv": 64}
    model = T5ForConditionalGeneration(T5Config(vocab_size=int(sids.max()) + 1, decoder_start_token_id=0, **shape))
    pairs = [(items[:end], items[end]) for items in sequences for end in range(1, len(items) - 1)]
    inputs = prompts_of([history for history, _ in pairs], sids, device)
    labels = torch.from_numpy(sids[[target for _, target in pairs]]).to(device)
    lengths, batches = (inputs > 0).sum(1).cpu(), []
    for _ in range(epochs):  # a batch has histories of about one length, so that little of it is padding
        parts = (lengths + 4 * LEVELS * torch.rand(len(pairs))).argsort().split(BATCH)
        batches += [parts[at] for at in torch.randperm(len(parts))]
    optimizer = torch.optim.AdamW(model.to(device).parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, len(batches), pct_start=0.3)
    for step, rows in enumerate(batches):
        ids = inputs[rows, : lengths[rows].max()]
        with torch.autocast("cuda", torch.bfloat16, enabled=device == "cuda"):
            loss = model(input_ids=ids, attention_mask=ids > 0, labels=labels[rows]).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % 500 == 0:
            print(f"step {step} of {len(batches)}: loss {loss.item():.3f}")
    return model.eval()


def generated(model, histories, sids):
    """The ten best items for each history, by `generate` with a trie."""
    item_of, children = {tuple(sid): item for item, sid in enumerate(sids.tolist())}, defaultdict(set)
    for sid in item_of:
        for level in range(LEVELS):
            children[sid[:level]].add(sid[level])
    for inputs in prompts_of(histories, sids, model.device).split(50):
        found = model.generate(
            input_ids=inputs,
            attention_mask=inputs > 0,
            num_beams=BEAM,
            num_return_sequences=10,
            max_new_tokens=LEVELS,
            prefix_allowed_tokens_fn=lambda _, ids: list(children[tuple(ids[1:].tolist())]) or [0],
        )
        yield from ([item_of.get(tuple(sid)) for sid in ten] for ten in found[:, 1:].view(-1, 10, LEVELS).tolist())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, default=Path("tiger"))
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--checked", type=int, default=1000, help="users on whom generate is run too")
    options, device = parser.parse_args(), "cuda" if torch.cuda.is_available() else "cpu"
    items, events = pq.read_table(options.data / "items.parquet"), options.data / "events.parquet"
    ids, log = items["item_id"].cast(pa.string()).to_pylist(), pq.read_table(events)
    row_of, by_user = {id: row for row, id in enumerate(ids)}, defaultdict(list)
    for event in log.sort_by(
        [(name, "ascending") for name in ("timestamp", "position") if name in log.column_names]
    ).to_pylist():
        by_user[event["user_id"]].append(row_of[str(event["item_id"])])
    sequences = [sequence for sequence in by_user.values() if len(sequence) > 1]
    texts = zip(*(items[name].fill_null("").to_pylist() for name in ("title", "text") if name in items.column_names))

    torch.manual_seed(0)
    sids = semantic_ids([" ".join(parts) for parts in texts], min(256, len(ids) // 8))
    tiger = train(sequences, sids, options.epochs, device)
    tiger.save_pretrained(options.out / "t5")

    silvergrace.publish.build(
        items.append_column("sid", pa.array(sids.tolist())),
        decoder=options.out / "t5",
        events=events,
        holdout=True,
        config={"prompt": {"max_items": HISTORY}, "retrieval": {"beams": [BEAM]}},
        out=options.out / "model.pt",
    )
    histories, targets = zip(*((sequence[:-1], sequence[-1]) for sequence in sequences[: options.checked]))
    requests = [
        {"history": [ids[row] for row in rows], "mode": "generative", "rank": False, "k": 10} for rows in histories
    ]
    ours = [[row_of[id] for id in one.ids] for one in silvergrace.load(options.out / "model.pt").retrieve(requests)]
    theirs = list(generated(tiger, histories, sids))
    for name, found in {"generate": theirs, "silvergrace": ours}.items():
        print(f"Recall@10 by {name}: {np.mean([target in ten for target, ten in zip(targets, found)]):.4f}")
    same = np.mean([set(one) == set(other) for one, other in zip(ours, theirs)])
    print(f"The same ten items for {same:.1%} of the users")
    print(f"Now run: silvergrace compare {options.out / 'model.pt'} --events {events} --out {options.out / 'report'}")


if __name__ == "__main__":
    main()
