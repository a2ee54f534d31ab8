"""The state's folder and files."""

import shutil
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from silvergrace import InputError
from silvergrace.serving.storage.edit_log import read_edits
from silvergrace.serving.storage.interface import STATE
from silvergrace.serving.storage.models import TABLES
from silvergrace.serving.storage.sqlite.schema import SCHEMA_VERSION, SCHEMAS
from silvergrace.serving.storage.state import State, open_reader
from tests.serving.faults import choices_of, full_disk, remember, rows_of
from tests.serving.hosts import serving, wait_until


@pytest.mark.slow
def test_a_full_disk_and_a_replaced_folder_fail_every_change_for_good(make_store, tmp_path):
    store, experiment = make_store(), {"arms": [{"name": "a", "weight": 1}, {"name": "b", "weight": 1}]}
    folder, later = store / ".state", (store / "ads/10.pt").rename(tmp_path / "10.pt")
    with serving(store) as host:

        def loaded():
            return [one["modelVersion"] for one in host.manage("GET", "/models/ads/all").json]

        later.rename(store / "ads/10.pt")
        older, first = shutil.copytree(folder, tmp_path / "older"), host.predict().json["ids"][0]
        assert host.change("pause", item_ids=[first]).status == 200
        before, answer, children = rows_of(folder), host.predict().json, host.children()
        with ThreadPoolExecutor(1) as pool:
            promoting = pool.submit(host.promote, 10)
            wait_until(lambda: len(host.children()) > len(children))  # or the worker would inherit the limit
            with full_disk(host.process.pid):
                assert "state.db in the state cannot be written" in promoting.result().json["message"]
        assert host.change("pause", item_ids=[first]).status == 200
        assert (loaded(), host.children(), rows_of(folder)) == (["9"], children, before)
        assert list(host.manage("GET", "/catalog/ads").json["versions"]) == ["9"]

        folder.rename(tmp_path / "moved")
        older.rename(folder)
        replies = [
            host.change("pause", item_ids=["a"]),
            host.change("delete", item_ids=["a"]),
            host.promote(9),
            host.manage("PUT", "/experiments/ads/e", body=experiment),
        ]
        assert [(reply.status, "was removed, replaced" in reply.json["message"]) for reply in replies] == [
            (500, True)
        ] * 4
        assert host.predict().json == answer
        host.worker().kill()
        wait_until(lambda: '"restart failed"' in host.log())
        assert host.predict().status == 503
        shutil.rmtree(folder)
        (tmp_path / "moved").rename(folder)
        wait_until(lambda: host.predict().status == 200)
        assert (host.predict().json, rows_of(folder)) == (answer, before)

        assert host.promote(9).status == host.manage("POST", "/models?url=ads/10.pt").status == 200
        before = rows_of(folder)
        with full_disk(host.process.pid):
            assert host.promote(10).status == host.manage("DELETE", "/models/ads/10").status == 500
        assert host.manage("POST", "/models?url=ads/9.pt").status == 200  # which sends the routes again
        assert (host.predict().json, loaded(), rows_of(folder)) == (answer, ["9", "10"], before)

        with open_reader(folder).snapshot(STATE) as earlier:  # another process reads while the host writes
            assert earlier.execute("SELECT * FROM defaults").fetchall() == [("ads", "9")]
            assert host.promote(10).status == 200
            with open_reader(folder).snapshot(STATE) as after:
                assert after.execute("SELECT * FROM defaults").fetchall() == [("ads", "10")]
        held = [file.path for child in host.children() for file in child.open_files()]
        assert not [path for path in held if path.endswith(".state/lock")]


def test_a_lazy_folder_is_made_at_the_first_change_and_by_one_host_only(tmp_path):
    first, second = State(tmp_path / "s", lazy=True), State(tmp_path / "s", lazy=True)
    assert (choices_of(first).defaults, list(tmp_path.iterdir())) == ({}, [])
    remember(first, "ads", "1", as_default=True)
    with first.transaction(STATE) as writer:
        assert [writer.execute(f"PRAGMA {one}").fetchone()[0] for one in ("journal_mode", "synchronous")] == ["wal", 2]
    with pytest.raises(InputError, match="another host holds it"):
        State(tmp_path / "s", lazy=True)
    first.close()
    with pytest.raises(InputError, match="another host has made it"):
        remember(second, "ads", "2", as_default=True)
    with closing(State(tmp_path / "s", lazy=True)) as third:
        assert choices_of(third).defaults == {"ads": "1"}


def test_a_folder_that_cannot_be_made_fails_only_a_change(tmp_path):
    (tmp_path / "file").touch()  # permissions would not stop root
    state = State(tmp_path / "file/s", lazy=True)
    assert sorted(choices_of(state).loaded) == []
    with pytest.raises(InputError, match="Give --state"):
        remember(state, "ads", "1", as_default=True)


@pytest.mark.parametrize("reader", [State, read_edits])
@pytest.mark.parametrize("file", SCHEMAS)
def test_a_newer_schema_in_any_file_is_refused_and_no_database_is_touched(tmp_path, file, reader):
    with closing(sqlite3.connect(tmp_path / file)) as database:
        database.execute(f"PRAGMA user_version = {SCHEMA_VERSION + 1}")
    before = (tmp_path / file).read_bytes()
    with pytest.raises(InputError, match=f"{file} has schema version {SCHEMA_VERSION + 1}, which is newer.*Upgrade"):
        reader(tmp_path)
    assert {path.name: path.read_bytes() for path in tmp_path.glob("*.db")} == {file: before}


@pytest.mark.parametrize("kept", [0, 4096])
def test_a_damaged_database_is_named(tmp_path, kept):
    State(tmp_path).close()
    data = (tmp_path / STATE).read_bytes()
    (tmp_path / STATE).write_bytes(data[:kept].ljust(len(data), b"?"))
    with pytest.raises(InputError, match=f"{STATE} cannot be read"), closing(State(tmp_path)) as state:
        choices_of(state)


def test_every_table_with_a_model_is_moved_and_dropped_with_all_its_columns(tmp_path):
    query = """
        SELECT tables.name, group_concat(columns.name, ', ')
        FROM sqlite_master AS tables, pragma_table_info(tables.name) AS columns
        WHERE tables.type = 'table' GROUP BY 1 HAVING sum(columns.name = 'model')
    """
    with closing(State(tmp_path)) as state:
        for file in SCHEMAS:
            listed = {table: f"model, {columns}" for table, columns in TABLES.get(file, {}).items()}
            assert dict(state.storage.read(file, query)) == listed


def test_a_read_sees_a_commit_that_was_made_during_another_read(tmp_path):
    began, ended = threading.Event(), threading.Event()

    def linger(cursor, row):
        if not began.is_set():
            began.set()
            ended.wait(0.5)
        return row

    with closing(State(tmp_path)) as state, ThreadPoolExecutor(1) as pool:
        for version in "123":
            remember(state, "ads", version, as_default=True)
        state.storage._databases[STATE]._reader.row_factory = linger
        pool.submit(state.storage.read, STATE, "SELECT * FROM loaded")
        assert began.wait(30)
        remember(state, "ads", "4", as_default=True)
        assert state.storage.read(STATE, "SELECT * FROM defaults") == [("ads", "4")]
        ended.set()
