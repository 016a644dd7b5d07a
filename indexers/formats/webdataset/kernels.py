"""The walk through a tar archive's headers, in compiled code: ustar, GNU and pax.

On its way it reads the sizes of ordinary JPEGs and PNGs, and members that spell an integer, so that no Python runs for
the members of a usual shard.
"""

from indexers.base.arena import Array, Bytes
from indexers.base.intrinsics import load_be64, load_le64
from indexers.base.jit import inline, routine
from indexers.codecs.jpeg.header import be16, find_frame
from indexers.formats.archives.records import FOLDER, INTEGER, UNSEEN
from indexers.storage.syscalls import fill, int64

BLOCK = 512
LOOK_BYTES = 2**12 - BLOCK  # of a member, for what it holds

# The state of a walk. The buffer holds the file from HELD_AT to HELD_END. The next member's headers start at AT, and
# it needs the file up to WANTED. HOP is how far the last member reached.
AT, WANTED, HELD_AT, HELD_END, HOP, COUNT, NAME_BYTES, LONGEST, STATE_WORDS = range(9)
# Why a walk stops. After CUT_MEMBER, the member's name has been written but not counted.
HUNGRY, FULL, ZEROS, CUT_HEADER, CUT_MEMBER, BAD_HEADER, TOO_LONG, GOING = range(8)
# The columns of a member's facts. HEADER_AT is where its headers start; KEY and SUFFIX are hashes of the two parts
# of its name, the second from DOT on. FIRST and SECOND are its details.
HEADER_AT, TYPE, KEY, SUFFIX, DOT, FIRST, SECOND, FACT_WORDS = range(8)
PLAIN, DOUBTFUL, LINK, SPARSE = range(4)  # types. A doubtful name may be hidden
ORDINARY_PICTURE = 0  # a kind

_PNG, _IHDR = 0x0A1A0A0D474E5089, 0x524448490D000000
_PATH, _SIZE, _GNU_SPAR, _USTAR = 0x3D68746170, 0x3D657A6973, 0x726170732E554E47, 0x007261747375
_LOW_BYTES, _PRIME = 0x00FF00FF00FF00FF, 0x100000001B3
_SHORT_HOP, _LONG_READ = 2**13, 2**18
_MOST_DIGITS, _TENTH = 18, -(2**63 // 10)
_SLASH, _DOT, _SPACE, _ZERO, _MINUS, _UNDERSCORE, _AT_SIGN, _PLUS = b"/. 0-_@+"
# The types of header. The first five tell of the next header.
_PAX, _SOLARIS, _GLOBAL, _LONG_NAME, _LONG_LINK = b"xXgLK"
_FILE, _HARD_LINK, _SOFT_LINK, _FOLDER, _PIPE, _CONTIGUOUS, _DUMPED_FOLDER, _OLD_SPARSE = b"012567DS"


@inline
def _number(data: Bytes, at: int, end: int, base: int) -> int:
    """The number that starts after any spaces, or -1 unless a space, a zero byte or the end comes after it."""
    while at < end and data[at] == _SPACE:
        at += 1
    value, end = int64(0), min(end, at + _MOST_DIGITS)
    while at < end and _ZERO <= data[at] < _ZERO + base:
        value = value * base + data[at] - _ZERO
        at += 1
    return value if at == end or data[at] <= _SPACE else -1


@inline
def _size(data: Bytes, at: int) -> int:
    """The size in a header whose checksum is right. Else -1, or -2 for a block of zeros."""
    lanes = int64(0)
    for word in range(at, at + BLOCK, 8):
        value = int64(load_le64(data, word))
        lanes += (value & _LOW_BYTES) + (value >> 8 & _LOW_BYTES)
    if lanes == 0:
        return -2
    total = 8 * _SPACE + (lanes & 0xFFFF) + (lanes >> 16 & 0xFFFF) + (lanes >> 32 & 0xFFFF) + (lanes >> 48 & 0xFFFF)
    for place in range(at + 148, at + 156):
        total -= data[place]
    if total != _number(data, at + 148, at + 156, 8):
        return -1
    if data[at + 124] == 0x80:  # GNU's way with 8 GiB and more
        size = int64(load_be64(data, at + 128))
        return size if 0 <= size < 2**60 else -1
    return _number(data, at + 124, at + 136, 8)


@inline
def _append(names: Bytes, end: int, data: Bytes, at: int, most: int) -> int:
    """Copy a text of at most so many bytes, and give its new end."""
    for place in range(at, at + most):
        if data[place] == 0:
            break
        names[end] = data[place]
        end += 1
    return end


@inline
def _cut_name(names: Bytes, start: int, end: int, facts: Array) -> None:
    """Hash the key and the suffix, which begins after the first dot of the file's own name."""
    while end - start > 2 and names[start] == _DOT and names[start + 1] == _SLASH:
        start += 2
    dot, doubtful = end, False
    for at in range(start, end):
        letter = names[at]
        if letter == _SLASH:
            dot = end
        elif letter == _DOT and dot == end:
            dot = at
        is_first = at == start or names[at - 1] == _SLASH
        doubtful |= (is_first & ((letter == _DOT) | (letter == _UNDERSCORE) | (letter == _AT_SIGN))) | (letter == _PLUS)
    key = suffix = int64(1)
    for at in range(start, dot):
        key = (key ^ names[at]) * _PRIME
    for at in range(dot, end):
        suffix = (suffix ^ names[at]) * _PRIME
    facts[KEY], facts[SUFFIX], facts[DOT], facts[TYPE] = key, suffix, dot, DOUBTFUL if doubtful else PLAIN


@inline
def _look(data: Bytes, size: int, facts: Array) -> int:
    """The kind of a member that starts with `data`, if it is quickly told. Its details go into the facts."""
    frame = find_frame(data)
    if frame:
        facts[FIRST], facts[SECOND], components = be16(data, frame + 5), be16(data, frame + 7), data[frame + 9]
        is_ordinary = data[frame + 4] == 8 and (components == 1 or components == 3)
    elif len(data) > 32 and int64(load_le64(data, 0)) == _PNG and int64(load_le64(data, 8)) == _IHDR:
        sides = int64(load_be64(data, 16))
        facts[FIRST], facts[SECOND], is_ordinary = sides & 0xFFFFFFFF, sides >> 32, data[24] == 8
    else:
        at, end = int64(0), len(data)
        while end > 0 and (data[end - 1] == _SPACE or 9 <= data[end - 1] <= 13):
            end -= 1
        while at < end and data[at] == _SPACE:
            at += 1
        is_negative = at < end and data[at] == _MINUS
        if size != len(data) or at + is_negative == end:
            return UNSEEN
        value = int64(0)  # negated, since there is one more number below zero than above
        for place in range(at + is_negative, end):
            digit = int64(data[place]) - _ZERO
            if not 0 <= digit < 10 or value < _TENTH or (value == _TENTH and digit > 7 + is_negative):
                return UNSEEN
            value = value * 10 - digit
        facts[FIRST] = value if is_negative else -value
        return INTEGER
    return ORDINARY_PICTURE if is_ordinary and facts[FIRST] > 0 and facts[SECOND] > 0 and size < 2**26 else UNSEEN


@inline
def _step(data: Bytes, file_size: int, state: Array, members: Array, all_facts: Array, names: Bytes) -> int:
    """Take in the next member, or say why not."""
    at, held_at, start = state[AT], state[HELD_AT], state[NAME_BYTES]
    end, told_size, sparse = start, int64(-1), False
    while True:
        state[WANTED] = at + BLOCK
        if at + BLOCK > file_size:
            return CUT_HEADER
        if at + BLOCK > state[HELD_END] or at < held_at:
            return HUNGRY
        header = at - held_at
        size, kind = _size(data, header), data[header + 156]
        if size < 0:
            return ZEROS if size == -2 and at == state[AT] else BAD_HEADER
        at += BLOCK
        is_pax = kind in (_PAX, _SOLARIS)
        if not (is_pax or kind in (_GLOBAL, _LONG_NAME, _LONG_LINK)):
            break
        state[WANTED] = at + size
        if at + size - state[AT] > state[LONGEST]:
            return TOO_LONG
        if at + size + BLOCK > file_size:
            return CUT_HEADER
        if at + size + BLOCK > state[HELD_END]:
            return HUNGRY
        if start + size + BLOCK > len(names):
            return FULL
        place, last = at - held_at, at - held_at + size
        if kind == _LONG_NAME:
            end = _append(names, start, data, place, size)
        while is_pax and place < last and data[place] != 0:  # each record is "LENGTH KEY=VALUE\n"
            after, word = place + _number(data, place, last, 10), place
            while word < last and data[word] != _SPACE:
                word += 1
            if not word + 3 < after <= last:
                return BAD_HEADER
            keyword = int64(load_le64(data, word + 1))
            if keyword & 0xFFFFFFFFFF == _PATH:
                end = _append(names, start, data, word + 6, after - word - 7)
            elif keyword & 0xFFFFFFFFFF == _SIZE:
                told_size = _number(data, word + 6, after - 1, 10)
                if told_size < 0:
                    return BAD_HEADER
            sparse |= keyword == _GNU_SPAR
            place = after
        at += -(-size // BLOCK) * BLOCK

    count = state[COUNT]
    if count == len(members) or start + BLOCK > len(names):
        return FULL
    if end == start:
        if int64(load_le64(data, header + 257)) & 0xFFFFFFFFFFFF == _USTAR and data[header + 345] != 0:
            end = _append(names, end, data, header + 345, 155)
            names[end] = _SLASH
            end += 1
        end = _append(names, end, data, header, 100)
    if end == start:
        return BAD_HEADER
    names[end] = 0
    is_folder = kind in (_FOLDER, _DUMPED_FOLDER) or names[end - 1] == _SLASH
    size = size if told_size < 0 else told_size
    if _HARD_LINK <= kind <= _PIPE:  # links, devices and folders have no data
        size = 0
    more = kind == _OLD_SPARSE and data[header + 482] != 0
    while more:  # the map of a sparse file goes on
        state[WANTED] = at + BLOCK
        if at + BLOCK > file_size:
            return CUT_MEMBER
        if at + BLOCK - state[AT] > state[LONGEST]:
            return TOO_LONG
        if at + BLOCK > state[HELD_END]:
            return HUNGRY
        more, at = data[at - held_at + 504] != 0, at + BLOCK
    state[WANTED] = at + size
    if size > file_size - at:
        return CUT_MEMBER
    state[WANTED] = at + min(size, LOOK_BYTES)
    if state[WANTED] > state[HELD_END]:
        return HUNGRY

    member, facts = members[count], all_facts[count]
    _cut_name(names, start, end, facts)
    facts[HEADER_AT], member.offset, member.stored, member.nbytes, member.size = state[AT], at, size, size, size
    member.kind = FOLDER if is_folder else _look(data[at - held_at : state[WANTED] - held_at], size, facts)
    facts[TYPE] = SPARSE if sparse or kind == _OLD_SPARSE else LINK if _HARD_LINK <= kind <= _SOFT_LINK else facts[TYPE]
    at += -(-size // BLOCK) * BLOCK
    state[HOP], state[AT] = at - state[AT], at
    if is_folder or facts[TYPE] >= LINK or kind in (0, _FILE, _CONTIGUOUS):  # no device, pipe or label
        state[COUNT], state[NAME_BYTES] = count + 1, end + 1
    return GOING


@routine
def walk(descriptor: int, file_size: int, data: Bytes, state: Array, members: Array, facts: Array, names: Bytes) -> int:
    """Take in members until there is a reason to stop. With a descriptor it refills `data`, as far as that has room."""
    while True:
        reason = _step(data, file_size, state, members, facts, names)
        if reason == HUNGRY and descriptor >= 0:
            at = state[AT]
            nbytes = max(state[WANTED] - at + BLOCK, _LONG_READ if state[HOP] < _SHORT_HOP else 2 * BLOCK + LOOK_BYTES)
            nbytes, state[HELD_END] = min(nbytes, file_size - at), 0
            if not fill(descriptor, at, data, 0, nbytes):
                return HUNGRY
            state[HELD_AT], state[HELD_END] = at, at + nbytes
        elif reason != GOING:
            return reason
