"""Reads a schedule back into Python, by the records' own field names."""

from types import SimpleNamespace

from kvattn.kernels.schedule import records
from kvattn.kernels.tiles.visibility import Request


class ReadBack:
    def __init__(self, plan):
        self.work = plan._work
        self.schedule, self.policy = self.work.space.schedule, self.work.mode.policy
        self.words = self.schedule.data.tolist()
        self.live_at = records.HEADER_WORDS.value
        self.long_at = self.live_at + self.schedule.capacity * records.LIVE_WORDS.value
        self.pieces_at = self.long_at + self.schedule.capacity * records.LONG_WORDS.value

    def header(self, name):
        return self.words[getattr(records, name).value]

    def record(self, kind, table_at, index):
        names = [*Request._fields, *kind._fields[1:]]
        at = table_at + index * len(names)
        return SimpleNamespace(**dict(zip(names, self.words[at : at + len(names)], strict=True)))

    def longs(self):
        return [self.record(records.Long, self.long_at, index) for index in range(self.header("LONG_COUNT"))]

    def token(self, index):
        return self.record(records.Token, self.schedule.tokens_at, index)

    def merged(self):
        return [self.token(index) for index in range(self.header("TOKEN_COUNT"))]

    def by_worker(self):
        """The pieces that each of decode's workers takes, in order."""
        workers = [[] for _ in range(self.policy.workers)]
        for chain in range(self.header("CHAINS")):
            number = chain
            while number != records.NONE.value:
                piece = self.record(records.Piece, self.pieces_at, number)
                workers[chain % len(workers)].append(piece)
                number = piece.following
        return workers
