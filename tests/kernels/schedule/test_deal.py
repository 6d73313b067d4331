"""The schedule itself, read back: every row and key is dealt exactly once, and evenly."""

import random
from collections import defaultdict
from dataclasses import replace
from itertools import accumulate, pairwise

import pytest
import torch

pytest.importorskip("triton")

import triton
import triton.language as tl

from kvattn import AttentionBackend, AttentionMetadata
from kvattn.kernels.runtime import gpu, launch, tuning
from kvattn.kernels.schedule import pieces, records
from kvattn.providers.gpu.triton import TritonProvider
from tests.kernels.schedule.reader import ReadBack
from tests.support.forests import random_forest, tree
from tests.support.harness import DEVICE, E4M3, GPU, make_spec

SPECS = [
    make_spec((32, 8), 128),
    make_spec((8, 1), 128),
    make_spec((24, 2), 128),
    make_spec((28, 4), 128, window=700),
    make_spec((16, 2), 128, kv_dtype=E4M3),
    make_spec((8, 2), 64, batch_invariant=True),
    make_spec((71, 1), 64, causal=False),
]


@pytest.fixture(autouse=True)
def a_large_card(monkeypatch):
    """No attention runs here, so the interpreter can deal to as many processors as an H100 has."""
    monkeypatch.setattr(TritonProvider, "persistent", True)
    if not GPU:
        card = replace(gpu.find(torch.device("cpu")), processors=132)
        monkeypatch.setattr(gpu, "find", lambda _: card)


def plan(spec, requests, tables=None, static=False):
    backend = AttentionBackend.unbound(spec, page_size=16, device=DEVICE, provider="triton")
    starts = [0, *accumulate(-(-kv_len // 16) for _, kv_len in requests)]
    tables = tables or [range(*run) for run in pairwise(starts)]
    table = torch.nn.utils.rnn.pad_sequence([torch.tensor(row, dtype=torch.int32) for row in tables], batch_first=True)
    metadata = AttentionMetadata([0, *accumulate(q for q, _ in requests)], [kv for _, kv in requests], table)
    out = backend.static_plan(len(requests) + 3, metadata.query_start[-1] + 9, 200_000) if static else None
    return backend.plan(metadata, out=out), table.tolist()


@triton.jit
def spell_out(schedule, out, V: tl.constexpr, T: tl.constexpr):
    piece, kv_head = pieces.find_long_piece(schedule, records.read_rule(schedule, V), None, tl.program_id(0), V, T)
    fields = piece.request.index, kv_head, piece.start * V.group + piece.skip, piece.begin, piece.end, piece.part
    records.store_words(out + 6 * tl.program_id(0), fields, None)


def check_decode(made, spec, requests, table):
    """Each short request's keys are covered once, from its own pages, and its parts are all written once."""
    read, starts = ReadBack(made), [0, *accumulate(q for q, _ in requests)]
    covered, written = defaultdict(list), defaultdict(list)
    for own in read.by_worker():
        assert [piece.tall for piece in own] == sorted((piece.tall for piece in own), reverse=True)
        for piece in own:
            assert piece.q_len - piece.start <= (read.policy.short_len if piece.tall else read.policy.low_len)
            assert piece.begin % read.policy.tile == 0
            for new in range(piece.start, piece.q_len):
                request, part = piece.index, piece.part + new * spec.num_q_heads * piece.parts * (piece.part >= 0)
                if piece.shared:
                    member = read.token(piece.first_token + new)
                    request, new, part = member.index, member.new, member.part + piece.part
                    assert piece.end <= member.kv_len - member.q_len
                    columns = slice(piece.begin // 16, piece.end // 16)
                    assert table[request][columns] == table[piece.index][columns]
                covered[request, new].append((piece.begin, piece.end))
                written[starts[request] + new].append(part)

    merged = {token.token: token for token in read.merged()}
    short = [(index, *each) for index, each in enumerate(requests) if 0 < each[0] <= read.policy.short_len]
    assert covered.keys() == {(index, new) for index, q_len, _ in short for new in range(q_len)}
    for (request, new), ranges in covered.items():
        (q_len, kv_len), ranges = requests[request], sorted(ranges)
        first = max(kv_len - q_len - (spec.window or 2**40) + 1, 0)
        assert (ranges[0][0], ranges[-1][1]) == (first // read.policy.tile * read.policy.tile, kv_len)
        assert all(before[1] == after[0] for before, after in pairwise(ranges))
        token = merged.get(starts[request] + new)
        parts = [-1] if token is None else list(range(token.part, token.part + token.parts))
        assert sorted(written[starts[request] + new]) == parts

    runs = sorted((token.part, token.part + token.parts * spec.num_q_heads) for token in merged.values())
    assert all(before[1] <= after[0] for before, after in pairwise([*runs, (read.work.parts.rows, 0)]))
    return read


def check_prefill(made, spec, requests):
    """Each tile of a long request's rows meets, once for each KV head, the keys that any of those rows sees."""
    read, provider, group = ReadBack(made), made._provider, spec.num_q_heads // spec.num_kv_heads
    out = torch.zeros(read.header("LONG_PIECES"), 6, dtype=torch.int32, device=DEVICE)
    tile = tuning.prefill(provider.variant, provider.gpu).tile
    launch.launch(
        spell_out, provider.gpu, (len(out), 1, 1), launch.Options(), read.schedule, out, provider.variant, tile
    )
    covered = defaultdict(list)
    for request, kv_head, row, begin, end, part in out.tolist():
        covered[request, kv_head, row].append((begin, end, part))
    longs = {long.index: long for long in read.longs()}
    assert longs.keys() == {index for index, (q_len, _) in enumerate(requests) if q_len > read.policy.short_len}
    heads = range(spec.num_kv_heads)
    tiles = {
        (index, head, row) for index in longs for head in heads for row in range(0, requests[index][0] * group, 128)
    }
    assert covered.keys() == tiles
    for (request, _, row), found in covered.items():
        (q_len, kv_len), long, window = requests[request], longs[request], spec.window or 2**40
        first, last = (kv_len - q_len + min(each // group, q_len - 1) for each in (row, row + 127))
        ranges = sorted((begin, end) for begin, end, _ in found if begin < end)
        assert (ranges[0][0], ranges[-1][1]) == (max(first - window + 1, 0), last + 1 if spec.causal else kv_len)
        assert all(before[1] == after[0] for before, after in pairwise(ranges))
        parts = [long.first_part + split for split in range(long.splits)] if long.splits > 1 else [-1]
        assert sorted(part for _, _, part in found) == parts


def tiles_by_worker(read):
    tile, restart = read.policy.tile, read.policy.restart
    return [sum(-(-(piece.end - piece.begin) // tile) + restart for piece in own) for own in read.by_worker()]


@pytest.mark.parametrize("seed", range(28))
def test_every_row_and_key_of_a_random_batch_is_dealt_once(seed):
    draw, spec = random.Random(seed), SPECS[seed % len(SPECS)]
    new_tokens = draw.choice([(1,), (4,), (0, 1, 1, 2, 8), (1,) * 12 + (3, 20, 40)])
    count = draw.choice([1, 5, 40] if max(new_tokens) > 8 else [2, 9, 70, 300])
    requests, tables = random_forest(draw, count, draw.choice([300, 3000, 12_000]), new_tokens=new_tokens)
    made, table = plan(spec, requests, tables, static=seed % 2)
    check_decode(made, spec, requests, table)
    if GPU or ReadBack(made).header("LONG_PIECES") < 200:
        check_prefill(made, spec, requests)


@pytest.mark.parametrize("spec", SPECS[:5], ids=lambda spec: str(spec.num_q_heads))
@pytest.mark.parametrize("count", [1, 7, 64, 300])
def test_decodes_are_dealt_evenly(spec, count):
    draw = random.Random(count)
    requests = [(1, int(draw.lognormvariate(8, 1.2)) % 100_000 + 1) for _ in range(count)]
    made, table = plan(spec, requests)
    read = check_decode(made, spec, requests, table)
    loads = tiles_by_worker(read)
    assert max(loads) <= 1.07 * max(sum(loads) / len(loads), read.policy.min_share) + 3


def test_a_short_chunk_of_a_long_request_fills_the_card():
    requests = [(16, 100_000)]
    made, _ = plan(SPECS[1], requests)
    check_prefill(made, SPECS[1], requests)
    processors = ReadBack(made).policy.processors
    assert 0.7 * processors <= ReadBack(made).header("LONG_PIECES") <= processors


def test_prefill_leaves_decode_the_processors_that_it_does_not_need():
    requests = [(1, 4096)] * 127 + [(1024, 8192)]
    made, table = plan(SPECS[0], requests)
    read = check_decode(made, SPECS[0], requests, table)
    programs, processors, loads = read.header("PROGRAMS"), read.policy.processors, tiles_by_worker(read)
    assert 0.25 * processors < programs < 0.75 * processors
    early = (processors - programs) * read.policy.per_processor // read.policy.columns
    assert min(loads[: early - 1]) > 2 * max(loads[early:]), "a worker that waits for prefill gets little"


@pytest.mark.parametrize("requests", [[(1024, 8192)], [(1, 4096)] * 30])
def test_prefill_keeps_every_processor_unless_there_is_decode_beside_it(requests):
    read = ReadBack(plan(SPECS[0], requests)[0])
    assert read.header("PROGRAMS") == read.policy.processors


def test_the_tiles_of_a_wide_group_are_cut_alike_and_start_together():
    requests, tables = tree((1, 1024), (64, 0), own=256)
    made, table = plan(SPECS[0], requests, tables)
    firsts = [own[0] for own in check_decode(made, SPECS[0], requests, table).by_worker() if own and own[0].shared]
    by_tile = defaultdict(list)
    for piece in firsts:
        by_tile[piece.start].append((piece.begin, piece.end))
    assert len(by_tile) == 4
    assert all(ranges == by_tile[0] and ranges[-1][1] == 16384 for ranges in by_tile.values())


def test_requests_past_the_room_for_members_read_alone():
    requests, tables = tree((1, 64), (90, 0), own=20, new=16)
    made, table = plan(SPECS[0], requests, tables)
    check_decode(made, SPECS[0], requests, table)
    stats = made.stats()
    assert 1024 + 90 * 20 < stats.keys_read < 0.7 * stats.keys_needed


def test_scratch_for_256_requests_is_under_128_mib_whatever_the_context():
    backend = AttentionBackend.unbound(SPECS[0], page_size=16, device=DEVICE, provider="triton")
    works = [backend.static_plan(256, 16384, context)._work for context in (4096, 1 << 20)]
    sizes = {work.parts.data.nbytes + work.space.schedule.data.nbytes for work in works}
    assert len(sizes) == 1
    assert sizes.pop() < 128 << 20
