"""When a range of keys is worth reading once for several requests. Every provider decides by these."""

LEVELS = 4  # the most groups that one request is in, each within the one before
STRIDE = 128  # a shared range ends on a multiple of this many keys
MIN_KEYS = 256  # in the range: for fewer, each member's part would cost as much as its keys
MIN_SAVED = 1024  # keys that the group does not read
MIN_GROWTH = 8  # the range is at least this fraction of the keys before it, which keeps levels for the long ones


def pays(users: int, begin: int, end: int) -> bool:
    return end - begin >= max(MIN_KEYS, begin // MIN_GROWTH) and (users - 1) * (end - begin) >= MIN_SAVED
