"""The SQL buffer, through which explorers in other processes feed a trainer.

Group n is the play of task n. The trainer asks for groups by adding empty rows, an explorer claims some and fills each
in once, and the trainer reads them by number. Reading changes nothing, so a trainer that resumes from a checkpoint
reads on from exactly there: whoever is killed, no stored group is lost and none enters the weights twice.
"""

import contextlib
import importlib
import json
import math
import threading
import time
import uuid
from collections.abc import Iterator
from typing import Any

import filelock

from ...envs import UsageError, require
from ...envs.support.redaction import scrub
from ...interactions import Episode
from ...interactions.files import from_record, to_line
from ..run.folder import RunFolder, make_folder

sql = require("sqlalchemy", "sql")

_schema = sql.MetaData()
# The names of the tables carry the version of their format.
_runs = sql.Table(
    "turngym_runs_1",
    _schema,
    sql.Column("run", sql.Text, primary_key=True),
    sql.Column("settings", sql.Text, nullable=False),
    sql.Column("version", sql.Integer, nullable=False, default=0),  # of the newest weights that were published
    sql.Column("step", sql.Integer),  # that the trainer has reached, if there has been one
)
_groups = sql.Table(
    "turngym_groups_1",
    _schema,
    sql.Column("run", sql.Text, primary_key=True),
    sql.Column("number", sql.Integer, primary_key=True),
    sql.Column("explorer", sql.Text, nullable=False, default=""),
    sql.Column("episodes", sql.Text),  # a line of JSON for each
)
_explorers = sql.Table(
    "turngym_explorers_1",
    _schema,
    sql.Column("run", sql.Text, primary_key=True),
    sql.Column("explorer", sql.Text, primary_key=True),
    sql.Column("seen", sql.Double, nullable=False),
)
_EMPTY = _groups.c.episodes.is_(None)
sql.Index("turngym_empty_1", _groups.c.run, _groups.c.number, sqlite_where=_EMPTY, postgresql_where=_EMPTY)


class Database:
    """One run's rows. A file in the run's folder names them, so that runs can share a database."""

    def __init__(self, folder: RunFolder) -> None:
        """Refuse a database that cannot serve this run. A new run writes nothing until `join`."""
        self._folder, self._config, self._name = folder, folder.config, uuid.uuid4().hex
        self._engine = _engine(self._config.buffer.source, str(folder.path / "buffer.sqlite"))
        self._insert = importlib.import_module(f"sqlalchemy.dialects.{self._engine.dialect.name}").insert
        if (folder.path / "buffer.id").exists():
            self.join()
        elif self._engine.dialect.name != "sqlite":
            self._execute(sql.select(1))

    def join(self) -> None:
        """Find the run's rows, or begin them."""
        make_folder(path := self._folder.path)
        with filelock.FileLock(path / ".buffer.lock"), self._transaction() as connection:
            if not (file := path / "buffer.id").exists() or not file.read_text():
                file.write_text(uuid.uuid4().hex)
            self._run = file.read_text()
            _schema.create_all(connection)
            row = {"run": self._run, "settings": json.dumps(self._folder.identity)}
            connection.execute(self._insert(_runs).values(row).on_conflict_do_nothing())
        if difference := self._folder.difference(json.loads(self.state().settings)):
            raise UsageError(f"the buffer of {path} is that of a different run: {difference}; set another output_dir")

    def state(self) -> Any:
        """The run's row."""
        return self._execute(sql.select(_runs).where(_runs.c.run == self._run))[0]

    def announce(self, **values: int) -> None:
        """Set the run's `version` or `step`."""
        self._execute(_runs.update().where(_runs.c.run == self._run).values(values))

    def ask_for(self, numbers: range) -> None:
        rows = [{"run": self._run, "number": number} for number in numbers]
        self._execute(self._insert(_groups).on_conflict_do_nothing(), rows)

    def ask_again(self, numbers: list[int]) -> None:
        self._execute(_groups.update().where(self._numbered(numbers)).values(explorer="", episodes=None))

    def _missing(self, end: int) -> int:
        """How many of the groups that were asked for, below number `end`, are not stored yet."""
        return self._execute(sql.select(sql.func.count()).where(self._empty, _groups.c.number < end))[0][0]

    def read(self, numbers: range) -> list[Episode]:
        """These groups, once they are stored. The wait begins again whenever one arrives."""
        since, before = time.monotonic(), 0
        while missing := self._missing(numbers.stop):
            since, before = since if missing == before else time.monotonic(), missing
            self._pause(since, "no episodes came; is a process with --mode explore running on this output_dir?")
        rows = self._execute(sql.select(_groups.c.episodes).where(self._numbered(numbers)).order_by(_groups.c.number))
        return [from_record(json.loads(line)) for (lines,) in rows for line in lines.split("\n")]

    @contextlib.contextmanager
    def exploring(self) -> Iterator[None]:
        """Join as an explorer, whose claims hold until it leaves. A thread renews them, as play may outlast a lease."""
        over = threading.Event()

        def beat() -> None:
            while not over.wait(self._config.buffer.lease / 4):
                with contextlib.suppress(ConnectionError):  # The main thread will meet it too, and say so.
                    self._show_life()

        self.join()
        self._show_life()
        (thread := threading.Thread(target=beat, name="turngym-heartbeat", daemon=True)).start()
        try:
            yield
        finally:
            over.set()
            thread.join()
            with contextlib.suppress(ConnectionError):
                self._execute(_explorers.delete().where(_explorers.c.explorer == self._name))
            self.close()

    def _show_life(self) -> None:
        seen = {"seen": time.time()}
        insert = self._insert(_explorers).values(run=self._run, explorer=self._name, **seen)
        self._execute(insert.on_conflict_do_update(index_elements=["run", "explorer"], set_=seen))

    def claim(self) -> list[int]:
        """The numbers of the groups to play, once there are some; none when the run needs no more."""
        config, since = self._config, time.monotonic()
        needs_no_trainer = config.most_stale + 1 >= config.steps and not config.algorithm.sft_warmup_steps
        while (reached := self.state().step) is None or reached < config.steps:
            if numbers := self._claim_share():
                return numbers
            if reached is None and needs_no_trainer and not self._missing(config.steps * config.groups):
                break
            self._pause(since, "no work came; is a process with --mode train running on this output_dir?")
        return []

    def _claim_share(self) -> list[int]:
        """This explorer's share of a step's groups, from the first that are neither stored nor with a live explorer."""
        recent = _explorers.c.seen > time.time() - self._config.buffer.lease
        live = sql.select(_explorers.c.explorer).where(_explorers.c.run == self._run, recent)
        share = math.ceil(self._config.groups / max(1, len(self._execute(live))))
        free = sql.select(_groups.c.number).where(self._empty, _groups.c.explorer.not_in(live))
        if not self._execute(free.limit(1)):  # In SQLite, even an update that changes nothing shuts others out.
            return []
        free = free.order_by(_groups.c.number).limit(share).with_for_update(skip_locked=True).correlate(None)
        claim = _groups.update().where(self._numbered(free)).values(explorer=self._name).returning(_groups.c.number)
        return sorted(number for (number,) in self._execute(claim))

    def store(self, number: int, episodes: list[Episode]) -> None:
        """Fill in a group, unless an explorer that took it over was quicker."""
        values = {"explorer": self._name, "episodes": "\n".join(map(to_line, episodes))}
        self._execute(_groups.update().where(self._empty, _groups.c.number == number).values(values))

    def close(self) -> None:
        self._engine.dispose()

    def _pause(self, since: float, complaint: str) -> None:
        """Pauses between looks at the database grow with the wait, which ends."""
        if (waited := time.monotonic() - since) > self._config.buffer.timeout:
            raise ConnectionError(f"for {self._config.buffer.timeout:g} s (buffer.timeout), {complaint}")
        time.sleep(min(1.0, 0.01 + waited / 20))

    @property
    def _empty(self) -> Any:
        return (_groups.c.run == self._run) & _EMPTY

    def _numbered(self, numbers: Any) -> Any:
        return (_groups.c.run == self._run) & _groups.c.number.in_(numbers)

    def _execute(self, statement: Any, rows: list[Any] | None = None) -> list[Any]:
        with self._transaction() as connection:
            result = connection.execute(statement, rows)
            return result.all() if result.returns_rows else []

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[Any]:
        try:
            with self._engine.begin() as connection:
                yield connection
        except sql.exc.DBAPIError as error:
            raise ConnectionError(scrub(f"the buffer {self._engine.url} failed: {error.orig}")) from None


def _engine(source: str | None, file: str) -> Any:
    try:
        url = sql.make_url(source) if source else sql.URL.create("sqlite", database=file)
    except (sql.exc.ArgumentError, ValueError) as error:
        raise UsageError(f"buffer.source is not a database URL: {error}") from None
    if url.get_backend_name() == "sqlite" and url.database not in (None, "", ":memory:"):
        return sql.create_engine(url, connect_args={"timeout": 120})
    if url.get_backend_name() not in ("postgresql", "postgres"):
        raise UsageError(f"buffer.source must be a file of SQLite or a PostgreSQL server, not {url}")
    require("psycopg", "sql")
    options = {"connect_timeout": 30, "keepalives_idle": 30, "tcp_user_timeout": 120_000}
    return sql.create_engine(url.set(drivername="postgresql+psycopg"), pool_pre_ping=True, connect_args=options)
