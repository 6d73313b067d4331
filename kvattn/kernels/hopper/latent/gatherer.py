"""The warpgroup that finds each piece, and brings its queries and keys to shared memory.

TMA brings the tiles that it can. The rest go row by row, so picked keys are like any others, and a row that is not the
request's is never read.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from kvattn.kernels.hopper.latent import jobs, rows
from kvattn.kernels.hopper.latent.channels import WARPS, Channels, key_slabs
from kvattn.kernels.hopper.mail import no_piece, post
from kvattn.kernels.hopper.ring import announce, reserve, slot, tile_of
from kvattn.kernels.runtime.overlap import await_inputs
from kvattn.kernels.runtime.views import matrix_row, row_starts
from kvattn.kernels.schedule import lists as listed
from kvattn.kernels.schedule import pieces
from kvattn.kernels.schedule.lists import Lists
from kvattn.kernels.schedule.records import Piece, Schedule, read_rule
from kvattn.kernels.tiles import visibility
from kvattn.kernels.tiles.attention import Inputs
from kvattn.kernels.tiles.visibility import Rule, Sight


class _Tile(NamedTuple):
    key: gl.tensor
    page: gl.tensor


@gluon.jit
def gather(
    channels: Channels,
    maps: gl.tuple,
    schedule: Schedule,
    inputs: Inputs,
    lists: Lists,
    chains: gl.tensor,
    V: gl.constexpr,
    T: gl.constexpr,
    LONG: gl.constexpr,
) -> None:
    rule, chain, number, turn, n = read_rule(schedule, V), gl.program_id(1), gl.program_id(1), 0, 0
    while chain < chains:
        piece, first_head = jobs.find(schedule, rule, inputs, lists, number, V, T, LONG)
        if piece.end >= 0:
            _feed(channels, maps, schedule, rule, inputs, lists, piece, first_head, turn, n, V, T, LONG)
            turn, n = turn + 1, n + jobs.count_tiles(piece, T)
        chain, number = pieces.advance(piece, chain)
    await_inputs(V.overlap)
    post(channels.pieces, turn, no_piece(-1), 0, WARPS)


@gluon.jit
def _feed(
    channels: Channels,
    maps: gl.tuple,
    schedule: Schedule,
    rule: Rule,
    inputs: Inputs,
    lists: Lists,
    piece: Piece,
    first_head: gl.tensor,
    turn: gl.tensor,
    n: gl.tensor,
    V: gl.constexpr,
    T: gl.constexpr,
    LONG: gl.constexpr,
) -> None:
    """A key, its page and its row are three loads, each of which needs the one before. They are a step apart."""
    kv_head = first_head // V.group
    if lists is not None:
        await_inputs(V.overlap)
    this = _find_pages(rule, inputs, piece, _find_keys(lists, piece, 0, V, T), V)
    following = _find_pages(rule, inputs, piece, _find_keys(lists, piece, 1, V, T), V)
    keys = _find_keys(lists, piece, 2, V, T)
    await_inputs(V.overlap)  # the others touch no tensor before they have a piece, so this waits for them too
    post(channels.pieces, turn, piece, first_head, WARPS)
    _, head, sight = jobs.find_rows(
        schedule, rule, inputs, piece, first_head, rows.layout(8), V, T, LONG, lists is not None
    )
    _copy_queries(channels, turn, inputs, sight, head, V)

    for tile in range(jobs.count_tiles(piece, T)):
        found = rows.find(inputs.cache, this.page, this.key, kv_head, V)
        codes, start = rows.load_codes(found, V, T), piece.begin + tile * T.keys
        later, keys = _find_pages(rule, inputs, piece, keys, V), _find_keys(lists, piece, tile + 3, V, T)
        if rows.widens(V, T):
            rows.prefetch(rows.find(inputs.cache, following.page, following.key, kv_head, V), V, T)
        if len(maps) > 0 and jobs.is_whole(rule, piece, start, V, T):
            pages = rows.find_boxes(matrix_row(inputs.table, piece.request.index), start, V, T)
            rows.copy_boxes(key_slabs(channels, n), maps, pages, start, kv_head, reserve(channels.k, n), V, T)
        else:
            full = reserve(channels.k, n)
            rows.place(channels, n, found, codes, V, T)
            if lists is not None:
                channels.keys.index(slot(channels.k, n)).store(this.key)
            async_copy.mbarrier_arrive(full)  # holds the barrier back until this thread's copies have landed
            announce(full)
        this, following, n = following, later, n + 1


@gluon.jit
def _find_keys(lists: Lists, piece: Piece, tile: gl.tensor, V: gl.constexpr, T: gl.constexpr) -> gl.tensor:
    place = piece.begin + tile * T.keys + gl.arange(0, T.keys, gl.SliceLayout(1, rows.layout(1, rows.lanes(V, T))))
    return gl.where(place < piece.end, place, -1) if lists is None else listed.load_keys(lists, piece, place)


@gluon.jit
def _find_pages(rule: Rule, inputs: Inputs, piece: Piece, key: gl.tensor, V: gl.constexpr) -> _Tile:
    if V.windowed:
        key = gl.where(key >= visibility.first_owned(rule, piece.request), key, -1)
    return _Tile(*listed.find_pages(inputs.table, piece.request, key, V))


@gluon.jit
def _copy_queries(
    channels: Channels, turn: gl.tensor, inputs: Inputs, sight: Sight, head: gl.tensor, V: gl.constexpr
) -> None:
    main, full = row_starts(inputs.q, sight.token, head), reserve(channels.q, turn)
    for half in gl.static_range(2):
        rows.copy(tile_of(channels.q, turn, half), main + half * (V.value_dim // 2), sight.live)
    if V.tail_dim:
        rows.copy(channels.q_tail.index(0), row_starts(inputs.q_tail, sight.token, head), sight.live)
    async_copy.mbarrier_arrive(full)
    announce(full)
