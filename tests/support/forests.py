"""Random requests whose block tables share pages, as an engine's prefix cache leaves them."""

import torch

from tests.support.harness import GARBAGE, Batch, fill_nan, make_backend


def random_forest(draw, requests, longest, page_size=16, new_tokens=(1,)):
    """(new tokens, keys) and pages for each request. Most begin with some of an earlier one's pages."""
    lengths, tables, fresh = [], [], iter(range(10**9))
    for _ in range(requests):
        parent = draw.choice(tables) if tables and draw.random() < 0.85 else []
        full = (lengths[tables.index(parent)][1] - lengths[tables.index(parent)][0]) // page_size if parent else 0
        kept = parent[: draw.choice([full, full, full // 2, draw.randint(0, full)])]
        q_len = draw.choice(new_tokens)
        kv_len = len(kept) * page_size + q_len + draw.choice([0, draw.randint(0, 40), draw.randint(0, longest)])
        lengths.append((q_len, kv_len))
        tables.append(kept + [next(fresh) for _ in range(-(-kv_len // page_size) - len(kept))])
    order = draw.sample(range(requests), requests)
    return [lengths[index] for index in order], [tables[index] for index in order]


def tree(*levels, own, new=1):
    """`levels` are (groups, pages): each request has its group's pages at every level, and then `own` keys."""
    requests, fresh = levels[-1][0], iter(range(10**9))
    tables = [[] for _ in range(requests)]
    for groups, pages in [*levels[:-1], (requests, -(-own // 16))]:
        ids = [[next(fresh) for _ in range(pages)] for _ in range(groups)]
        for request, table in enumerate(tables):
            table += ids[request % groups]  # so that a group's members are scattered through the batch
    return [(new, 16 * sum(pages for _, pages in levels[:-1]) + own)] * requests, tables


class SharedBatch(Batch):
    """A batch in the given pages. What no request owns is NaN."""

    def __init__(self, backend, requests, tables, **options):
        super().__init__(backend, [(q_len, 0) for q_len, _ in requests], **options)
        self.requests = requests
        self.first = [max(kv_len - q_len - (self.spec.window or 2**40) + 1, 0) for q_len, kv_len in requests]
        self.table = torch.full((len(requests), max(map(len, tables)) + 1), GARBAGE)
        for row, pages in zip(self.table, tables, strict=True):
            row[: len(pages)] = torch.tensor(pages, dtype=torch.int64)
        for pages in self.pages:
            fill_nan(pages)
        for request, (q_len, kv_len) in enumerate(requests):
            self.fill(request, 0, kv_len - q_len)


def shared_batch(provider, requests, tables, spec=None, page_size=16, **options):
    pages = 1 + max(page for table in tables for page in table)
    return SharedBatch(make_backend(provider, spec, pages, page_size), requests, tables, **options)
