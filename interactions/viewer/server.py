"""The viewer's server: one page that holds no data, and the calls with which it asks for some."""

from collections.abc import Sequence
from typing import Any

from pydantic import Field

from ...envs.http.serving import Answer, HttpServer, Post, Routes
from .assembly import assemble
from .index import Filter
from .reader import RunReader


class _Query(Filter):
    run: str = ""
    file: str = ""
    line: int = Field(default=0, ge=0, lt=2**63)
    offset: int = Field(default=0, ge=0)
    limit: int = Field(default=50, ge=0, le=256)


class ViewServer(HttpServer):
    token_env = "TURNGYM_VIEW_TOKEN"

    def __init__(
        self, runs: Sequence[RunReader], host: str = "127.0.0.1", port: int = 0, token: str | None = None
    ) -> None:
        super().__init__(host, port, token)
        self.page, self._runs = assemble().encode(), {run.name: run for run in runs}

    def routes(self) -> Routes:
        return {"/api/{name}": self._answer}

    async def _answer(self, post: Post, name: str) -> Answer:
        try:
            return 200, self._look_up(name, post.read(_Query))
        except (ValueError, RecursionError) as error:
            return self.refuse(400, str(error))
        except Exception as error:  # Such as a file that a resuming run has just removed. The page asks again.
            return self.refuse(500, repr(error))

    def _look_up(self, name: str, query: _Query) -> Any:
        if name == "runs":
            return [run.refresh() for run in self._runs.values()]
        if (run := self._runs.get(query.run)) is None:
            raise ValueError(f"no run named {query.run!r} is open")
        match name:
            case "curves":
                return run.curves()
            case "episodes":
                return run.episodes(Filter(**query.model_dump()), query.offset, query.limit)
            case "episode":
                return run.episode(query.file, query.line)
            case "tokens":
                return run.tokens(query.file, query.line)
        raise ValueError(f"there is no call {name!r}")
