"""The one queue. A request never waits for company: groups form while the replicas are busy."""

import asyncio
from dataclasses import dataclass

from .._loading import Array
from .messages import Backend, Feed, Refusal, ReplicaLost, kind_of, rows_of
from .metrics import Metrics

GROUPS_A_REPLICA = 2  # one travels while the other runs


@dataclass(eq=False)
class Waiting:
    feed: Feed
    wanted: tuple[int, ...]
    kind: object  # None if it must go alone
    rows: int
    answer: asyncio.Future[list[Array]]
    is_retry: bool = False


class Batcher:
    def __init__(self, backend: Backend, replicas: int, max_batch: int, metrics: Metrics) -> None:
        self._backend, self._replicas, self._max_batch, self._metrics = backend, replicas, max_batch, metrics
        self._queue: dict[Waiting, None] = {}  # oldest first
        self._under_way: set[asyncio.Task[None]] = set()

    async def infer(self, feed: Feed, wanted: tuple[int, ...]) -> list[Array]:
        rows = rows_of(feed)
        kind = (kind_of(feed), wanted) if rows else None
        request = Waiting(feed, wanted, kind, rows, asyncio.get_running_loop().create_future())
        self._queue[request] = None
        self._dispatch()
        try:
            return await request.answer
        finally:
            self._queue.pop(request, None)

    def _dispatch(self) -> None:
        while self._queue and len(self._under_way) < GROUPS_A_REPLICA * self._replicas:
            task = asyncio.create_task(self._send(self._take()))
            self._under_way.add(task)
            task.add_done_callback(self._finished)

    def _finished(self, task: asyncio.Task[None]) -> None:
        self._under_way.remove(task)
        self._dispatch()

    def _take(self) -> list[Waiting]:
        """The oldest request and others of its kind, but no more than one replica's share of those that wait."""
        first, *others = self._queue
        group, room = [first], self._max_batch - first.rows
        for request in others if first.kind else ():
            if room <= 0 or len(group) * self._replicas > len(others):
                break
            if request.kind == first.kind and request.rows <= room:
                group.append(request)
                room -= request.rows
        for request in group:
            del self._queue[request]
        return group

    async def _send(self, group: list[Waiting]) -> None:
        answers: list[list[Array] | Exception]
        try:
            outcome = await self._backend.infer([request.feed for request in group], group[0].wanted)
            self._metrics.model_calls += outcome.calls
            answers = list(outcome.answers)
        except ReplicaLost as lost:
            if not group[0].is_retry:
                return self._retry(group)
            answers = [Refusal(lost.status, lost.message)]
        except Exception as error:
            answers = [error] * len(group)
        for request, answer in zip(group, answers, strict=True):
            if request.answer.done():  # its client has left
                continue
            if isinstance(answer, Exception):
                request.answer.set_exception(answer)
            else:
                request.answer.set_result(answer)

    def _retry(self, group: list[Waiting]) -> None:
        """Once, and each alone, in case one of them is what ended the replica."""
        group = [request for request in group if not request.answer.done()]
        for request in group:
            request.kind, request.is_retry = None, True
        self._metrics.retries += len(group)
        self._queue = dict.fromkeys(group) | self._queue
