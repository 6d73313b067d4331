"""A step's block table. Very uneven lists stay end to end, since padding them would cost rows times the longest."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from kvattn.common import checks
from kvattn.planning import arrays
from kvattn.planning.arrays import Array

_CHEAP_ENTRIES = 1 << 16  # a table this small is padded however uneven it is
_UNSIGNED = {4: np.uint32, 8: np.uint64}


class Table(NamedTuple):
    ids: Array  # [requests, width], or end to end as [ids, 1]
    width: int  # of the longest row
    bounds: NDArray[np.int64] | None  # [requests + 1]: where each row begins, if they are end to end

    @classmethod
    def read(cls, given: object, requests: int, device: torch.device) -> "Table":
        if (rows := arrays.rows_of("block_table", given)) is not None:
            width, total = max(map(len, rows), default=0), sum(map(len, rows))
            if len(rows) == requests and requests * width > max(4 * total, _CHEAP_ENTRIES):
                bounds = np.cumsum([0, *map(len, rows)])
                return cls(Array(np.concatenate(rows)[:, None], None, (total, 1)), width, bounds)
            given = torch.from_numpy(arrays.padded(rows))
        ids = arrays.read("block_table", given, [requests, "pages"], device)
        return cls(ids, ids.shape[1], None)

    @classmethod
    def unpaged(cls, kv_lens: Array) -> "Table":
        """Each request's one page is the row at which its keys begin: see `checks.UNPAGED`."""
        shape = (kv_lens.shape[0], 1)
        if kv_lens.host is not None:
            lengths = kv_lens.host.astype(np.int64).clip(0, checks.MAX_CONTEXT)
            checks.integer("the sum of kv_lens", int(lengths.sum()), 0)
            return cls(Array((lengths.cumsum() - lengths)[:, None], None, shape), 1, None)
        assert kv_lens.resident is not None
        counts = kv_lens.resident.clamp(0, checks.MAX_CONTEXT)
        return cls(Array(None, (counts.cumsum(0) - counts)[:, None], shape), 1, None)

    @property
    def rows(self) -> Array | None:
        """`Step.table_rows`, with one more entry for the end of the last row."""
        return None if self.bounds is None else Array(self.bounds, None, self.bounds.shape)

    def row(self, request: int) -> NDArray[Any]:
        """A request's ids, for a table on the host."""
        ids = self.ids.host
        assert ids is not None
        return ids[request] if self.bounds is None else ids[self.bounds[request] : self.bounds[request + 1], 0]

    def pages_in_use(self, q_lens: NDArray[Any], kv_lens: NDArray[Any], left: int, page_size: int) -> int:
        """One more than the highest page id that the step reads or writes. Refuses one that is negative or absent."""
        table, width = self.ids.host, self.width
        assert table is not None
        # Read as unsigned, a negative id is higher than any other, so one maximum finds both.
        ids = table.ravel().view(_UNSIGNED[table.itemsize])
        if ids.size and self.bounds is None:  # the highest entry is the answer if it is in use, as with zero padding
            request, column = divmod(int(ids.argmax()), width)
            q_len, kv_len, page = q_lens.item(request), kv_lens.item(request), table.item(request, column)
            if page >= 0 and q_len and (kv_len - q_len - left) // page_size <= column < -(-kv_len // page_size):
                return page + 1

        (requests,) = (q_lens * kv_lens).nonzero()
        if not requests.size:
            return 0
        # A request uses one run of `ids`. These are the runs' edges: start, end, start, end, and so on.
        used, starts = kv_lens[requests], requests * width if self.bounds is None else self.bounds[requests]
        edges = starts.repeat(2)
        edges[::2] += np.maximum(used - q_lens[requests] - left, 0) // page_size
        edges[1::2] += (used + (page_size - 1)) // page_size
        if self.bounds is not None and (short := edges[1::2] > self.bounds[requests + 1]).any():
            run = short.argmax()
            entry = max(self.bounds[requests[run] + 1], edges[2 * run])
            raise _no_page(requests[run], entry - starts[run], used[run], "a shorter row")
        highest = np.maximum.reduceat(ids[: edges.item(-1)], edges[:-1])[::2].view(table.dtype)
        low, high = arrays.extent(highest)
        if low >= 0:
            return high + 1
        run = (highest < 0).argmax()
        entry = edges[2 * run] + (table.ravel()[edges[2 * run] :] < 0).argmax()
        raise _no_page(requests[run], entry - starts[run], used[run], table.ravel()[entry])


def within_rows(kv_lens: torch.Tensor, bounds: torch.Tensor, page_size: int) -> torch.Tensor:
    """For lengths that the host cannot check. One that would run on into the next row becomes -1, and so gives NaN."""
    return kv_lens.where(kv_lens <= bounds.diff().long() * page_size, -1)


def spread(ids: torch.Tensor, rows: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
    """Copy rows that lie end to end into a plain table, touching only as many entries as there are ids."""
    entry = torch.arange(len(ids), dtype=rows.dtype, device=rows.device)
    request = torch.searchsorted(rows, entry, right=True) - 1
    start = rows[request]
    column = (entry - start).clamp(max=table.shape[1] - 1)  # an id that does not fit repeats the last that does
    table[request, column] = ids[start + column, 0]
    return table


def _no_page(request: int, column: int, kv_len: int, got: object) -> ValueError:
    return ValueError(
        f"block_table[{request}][{column}] must be a page id, since kv_lens[{request}] is {kv_len}, got {got}"
    )
