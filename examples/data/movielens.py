"""Turn a MovieLens data set into silvergrace's tables. Every rating is an event.

Download one from https://grouplens.org/datasets/movielens/, and give its zip file or its folder:

    python examples/data/movielens.py ml-1m.zip --out movielens
"""

import csv
import io
import zipfile
from pathlib import Path

import pandas as pd
from tables import choose_events, options, write

Folder = Path | zipfile.Path
Tables = dict[str, pd.DataFrame]

RATINGS = ["user_id", "item_id", "rating", "timestamp"]
MOVIES = ["item_id", "title", "genres"]


def read_rows(file: Folder, separator: str, names: list[str], encoding: str = "latin-1") -> pd.DataFrame:
    """The older sets have no header and no quoting."""
    rows = io.StringIO(file.read_text(encoding=encoding).replace(separator, "\t"))
    return pd.read_csv(rows, sep="\t", names=names, quoting=csv.QUOTE_NONE, dtype={"zip_code": str}, na_filter=False)


def read_100k(folder: Folder) -> Tables:
    genres = read_rows(folder / "u.genre", "|", ["name", "number"])["name"].tolist()
    movies = read_rows(folder / "u.item", "|", ["item_id", "title", "released", "on_video", "url", *genres])
    movies["genres"] = ["|".join(name for name, has in zip(genres, row) if has) for row in movies[genres].to_numpy()]
    return {
        "items": movies[MOVIES],
        "events": read_rows(folder / "u.data", "\t", RATINGS),
        "users": read_rows(folder / "u.user", "|", ["user_id", "age", "gender", "occupation", "zip_code"]),
    }


def read_dat(folder: Folder) -> Tables:
    """1M and 10M. Only 1M describes its users, and only 10M is in UTF-8."""
    is_1m = (folder / "users.dat").exists()
    tables = {
        "items": read_rows(folder / "movies.dat", "::", MOVIES, "latin-1" if is_1m else "utf-8"),
        "events": read_rows(folder / "ratings.dat", "::", RATINGS),
    }
    if is_1m:
        users = read_rows(folder / "users.dat", "::", ["user_id", "gender", "age", "occupation", "zip_code"])
        # As numbers, the occupations' codes would be cut into bands as if they had an order.
        tables["users"] = users.assign(occupation="occupation " + users["occupation"].astype(str))
    return tables


def read_csv(folder: Folder) -> Tables:
    """20M and later, and the "latest" sets."""
    with (folder / "movies.csv").open("rb") as movies, (folder / "ratings.csv").open("rb") as ratings:
        return {
            "items": pd.read_csv(movies, header=0, names=MOVIES, na_filter=False),
            "events": pd.read_csv(ratings, header=0, names=RATINGS),
        }


def read(source: Path) -> Tables:
    root: Folder = source if source.is_dir() else zipfile.Path(source)
    for folder in [root, *root.iterdir()]:
        for name, reader in (("u.data", read_100k), ("ratings.dat", read_dat), ("ratings.csv", read_csv)):
            if (folder / name).exists():
                return reader(folder)
    raise ValueError(f"{source} holds no u.data, ratings.dat or ratings.csv. Give a MovieLens zip file or folder.")


def describe(movies: pd.DataFrame) -> pd.DataFrame:
    """Title and genres are the content. Genres and year are also attributes, for filters."""
    genres = [[name for name in names.split("|") if name != "(no genres listed)"] for names in movies["genres"]]
    titles = movies["title"]
    return movies[["item_id"]].assign(
        text=[" | ".join([title, *names]) for title, names in zip(titles, genres)],
        genres=genres,
        year=titles.str.extract(r"\((\d{4})\)\s*$", expand=False).astype("Int64"),
    )


def main() -> None:
    parser = options(__doc__, min_events=1)
    parser.add_argument("source", type=Path, help="the zip file, or the folder that it unpacks to")
    arguments = parser.parse_args()
    try:
        tables = read(arguments.source)
        tables["events"] = choose_events(tables["events"], arguments.min_events, arguments.positions)
        tables["items"] = describe(tables["items"][tables["items"]["item_id"].isin(tables["events"]["item_id"])])
        write(arguments.out, tables)
    except zipfile.BadZipFile:
        parser.error(f"{arguments.source} is not a whole zip file. Download it again, or give a folder.")
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
