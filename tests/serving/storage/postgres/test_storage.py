"""What only a database across a network can do to a state."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from silvergrace import InputError
from silvergrace.live.pauses import Names
from silvergrace.serving.limits import HttpError
from silvergrace.serving.storage import edit_log, pause_log
from silvergrace.serving.storage.edit_log import read_edits
from silvergrace.serving.storage.interface import PAUSES, STATE
from silvergrace.serving.storage.pause_log import PauseLog, pauses_since
from silvergrace.serving.storage.postgres import storage
from silvergrace.serving.storage.state import State, open_reader
from tests.serving.faults import change_every_file
from tests.serving.hosts import wait_until


@pytest.fixture
def opened():
    with ExitStack() as stack:
        yield lambda url, opener=State: stack.enter_context(closing(opener(url)))


def pause(state, id):
    asyncio.run(PauseLog(state, "ads").pause(Names([id], [], [])))


def paused(state):
    return sorted(pauses_since(state.storage, "ads").paused.item_ids)


def test_replicas_that_start_at_once_make_one_state_beside_other_tables(postgres, database_url, opened):
    postgres.execute("CREATE TABLE pauses (theirs int); INSERT INTO pauses VALUES (7)", database_url)
    with ThreadPoolExecutor(4) as pool:
        states = list(pool.map(opened, [database_url] * 4))
        list(pool.map(pause, states * 3, "abcdefghijkl"))
    assert (paused(states[0]), states[0].storage.number(PAUSES)) == (list("abcdefghijkl"), 12)
    assert postgres.execute("SELECT * FROM public.pauses", database_url) == [(7,)]


def test_a_start_forgets_the_replicas_that_died_long_ago(postgres, database_url, opened):
    storage = opened(database_url).storage
    for id in ("dead", "live"):
        storage.check_in(id, 30, b"")
    postgres.execute("UPDATE silvergrace.replicas SET contact = '2000-01-01' WHERE id = 'dead'", database_url)
    opened(database_url)
    assert postgres.execute("SELECT id FROM silvergrace.replicas", database_url) == [("live",)]


def test_many_ids_are_found_in_one_pass_whatever_the_statistics_say(database_url, opened, monkeypatch):
    monkeypatch.setattr(pause_log, "_IDS_AT_ONCE", 100)
    monkeypatch.setattr(edit_log, "_IDS_AT_ONCE", 100)
    count, ids = 5000, [str(number) for number in range(1, 5000, 5)]
    rows = f"FROM generate_series(1, {count}) AS id"
    read = "SELECT sum(pg_stat_get_xact_tuples_returned(oid)) FROM pg_class WHERE relname ~ '^(edits|pauses)'"
    with opened(database_url).transaction(PAUSES) as database:

        def cost(call, *arguments):
            (before,), found = database.execute(read).fetchone(), call(database, *arguments)
            return found, database.execute(read).fetchone()[0] - before

        for model in ("unanalysed", "absent from the statistics"):
            database.execute(f"INSERT INTO pauses SELECT ?, 'item_ids', id, 0 {rows}", (model,))
            database.execute(f"INSERT INTO edits SELECT ?, id, id / 1000 + 1, NULL, '{{}}' {rows}", (model,))
            paused, for_pauses = cost(pause_log._among, model, Names(ids, [], []))
            edits, for_edits = cost(edit_log.whole_edits, model, ids)
            assert (paused.item_ids, list(edits)) == (ids, ids)
            assert len(ids) <= min(for_pauses, for_edits) <= max(for_pauses, for_edits) <= count
            database.execute("ANALYZE pauses, edits")
        last, for_last = cost(edit_log.last_written, model)
        assert (last, for_last < 10) == (6, True)


def test_a_database_that_cannot_be_used_is_named_without_the_password(postgres, database_url, opened):
    def refusal(url):
        with pytest.raises(InputError) as refused:
            State(url)
        assert postgres.password not in str(refused.value)
        return str(refused.value)

    assert "password authentication failed" in refusal(database_url.replace("@", "x@"))
    assert "does not exist" in refusal(f"{database_url}x")
    assert "in UTF8" in refusal(postgres.url(postgres.make_database("TEMPLATE template0 ENCODING LATIN1")))
    state = opened(database_url)
    with pytest.raises(HttpError, match="too long") as refused:
        pause(state, "".join(str(hash((number,))) for number in range(999)))
    assert refused.value.status == 400
    for script, words in [
        ("UPDATE silvergrace.commits SET version = 99", "schema version 99, which is newer"),
        ("TRUNCATE silvergrace.commits", "not a whole state"),
        ("DROP SCHEMA silvergrace CASCADE; CREATE SCHEMA silvergrace CREATE TABLE theirs ()", "other tables"),
    ]:
        postgres.execute(script, database_url)
        assert words in refusal(database_url)
        with pytest.raises(HttpError):
            pause(state, "a")


def test_libpqs_variables_and_password_file_and_a_role_that_only_reads(postgres, opened, tmp_path, monkeypatch):
    name, file = postgres.make_database(), tmp_path / "pgpass"
    postgres.execute(f"ALTER DATABASE {name} SET synchronous_commit = off")
    file.write_text(f"*:*:*:ads:{postgres.password}\n*:*:*:reader:other\n")
    file.chmod(0o600)
    for variable, value in {"HOST": "127.0.0.1", "PORT": postgres.port, "DATABASE": name, "PASSFILE": file}.items():
        monkeypatch.setenv(f"PG{variable}", str(value))
    change_every_file(state := opened("postgresql://ads@"), "a")
    assert state.storage.read(STATE, "SELECT current_setting('synchronous_commit')") == [("on",)]
    postgres.execute("CREATE USER reader PASSWORD 'other' IN ROLE pg_read_all_data")
    assert list(read_edits("postgresql://reader@")["ads"].edits) == ["a"]


def test_a_commit_whose_answer_is_lost_is_found_out(database_url, proxy, opened, monkeypatch):
    state = opened(proxy.url(database_url))
    proxy.at_commit = "after"
    pause(state, "a")
    proxy.at_commit = "before"
    with pytest.raises(HttpError, match="Nothing has changed") as refused:
        pause(state, "b")
    assert (refused.value.status, paused(state), proxy.at_commit) == (503, ["a"], None)

    monkeypatch.setattr(storage, "RESOLVING_SECONDS", 0.2)
    proxy.at_commit, proxy.on_cut = "after", lambda: setattr(proxy, "refusing", True)
    with pytest.raises(HttpError, match="whole on every replica or not at all"):
        pause(state, "c")
    proxy.refusing = False
    wait_until(lambda: paused(state) == ["a", "c"])


def test_a_connection_that_hangs_fails_and_one_that_was_cut_is_replaced(database_url, proxy, opened, monkeypatch):
    state = opened(f"{proxy.url(database_url)}?connect_timeout=2")
    proxy.cut()
    pause(state, "a")
    with pytest.raises(HttpError, match="Nothing has changed"), state.transaction(PAUSES) as database:  # noqa: PT012
        database.connection.patience = 0.2
        proxy.flowing.clear()
        database.execute("DELETE FROM pauses")
    proxy.flowing.set()
    assert paused(state) == ["a"]


@pytest.mark.parametrize("in_pipeline", [False, True])
def test_a_host_that_stalls_with_the_lock_loses_it(database_url, opened, monkeypatch, in_pipeline):
    stalled, other = opened(database_url), opened(database_url)
    monkeypatch.setattr(storage, "STALLED_SECONDS", 1)

    def rows():
        yield ("lost",)
        pause(other, "a")

    with pytest.raises(HttpError, match="Nothing has changed"), stalled.transaction(PAUSES) as database:  # noqa: PT012
        monkeypatch.setattr(storage, "_begin", lambda _: "BEGIN")
        insert = "INSERT INTO pauses VALUES ('ads', 'item_ids', ?, 0)"
        database.executemany(insert, rows() if in_pipeline else list(rows()))
    assert paused(other) == ["a"]


def test_a_watcher_hears_of_changes_after_its_connection_is_cut(database_url, proxy, opened):
    state, heard = opened(database_url), []
    stop = opened(proxy.url(database_url), open_reader).watch(heard.append)
    for count in (1, 2):
        wait_until(lambda count=count: heard.count(STATE) == count)
        pause(state, "a")
        wait_until(lambda count=count: heard.count(PAUSES) == count)
        proxy.cut()
    stop()


@pytest.mark.parametrize("fate", ["dropped", "restored", "restored and changed"])
def test_a_database_that_has_lost_changes_is_not_believed_while_a_host_remembers(postgres, opened, fate):
    name = postgres.make_database()
    with closing(State(url := postgres.url(name))) as state:
        pause(state, "a")
    backup = postgres.make_database("" if fate == "dropped" else f"TEMPLATE {name}")
    state, reader = opened(url), opened(url, open_reader)
    pause(state, "b")
    assert pauses_since(reader, "ads").paused.item_ids == ["a", "b"]
    postgres.execute(f"DROP DATABASE {name} WITH (FORCE)")
    postgres.execute(f"ALTER DATABASE {backup} RENAME TO {name}")
    if fate == "restored and changed":
        for id in "xy":
            pause(opened(url), id)
    for call in (lambda: pause(state, "c"), state.storage.roster, lambda: pauses_since(reader, "ads")):
        with pytest.raises(HttpError, match="lacks changes that were acknowledged"):
            call()
    if fate != "restored and changed":
        try:
            state.storage.check_in("old", 30, b"")
        except HttpError:
            assert fate == "dropped"
        with pytest.raises(InputError, match="stop every host"):
            State(url)
