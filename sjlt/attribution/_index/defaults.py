"""The sizes that an index takes unless the user chooses. docs/index.md lists them."""

FULL_PROJ_DIM = 2**18  # which is also the most bits that a row takes
MAX_FLOAT_PROJ_DIM = 2**12
MAX_BITS = 4
PROJ_DIM_STEP = 1024  # which keeps the rotation of packed rows quick
MAX_DIRECTIONS = 1536
MIN_DIRECTIONS = 512
ENTRIES_PER_DIRECTION = 16  # more directions would make a small model slow, and gain little
# With fewer gradient entries than this for each output, c = 1 would leave many outputs unused.
MIN_ENTRIES_PER_OUTPUT = 4


def proj_dim(entries: int) -> int:
    """For a gradient with so many entries."""
    if entries <= MAX_FLOAT_PROJ_DIM:
        return max(1, entries)
    if entries * MAX_BITS <= FULL_PROJ_DIM:
        return entries - entries % PROJ_DIM_STEP
    # A shorter sketch leaves room for more bits.
    return min(FULL_PROJ_DIM, 1 << (entries.bit_length() - 1))


def nonzeros_per_column(entries: int, k: int) -> int:
    return 1 if entries >= MIN_ENTRIES_PER_OUTPUT * k else min(k, MIN_ENTRIES_PER_OUTPUT)


def bits(k: int) -> int | None:
    if k <= MAX_FLOAT_PROJ_DIM:
        return None
    return next((each for each in (MAX_BITS, 2) if each * k <= FULL_PROJ_DIM), 1)


def directions(k: int) -> int:
    return min(MAX_DIRECTIONS, max(MIN_DIRECTIONS, k // ENTRIES_PER_DIRECTION))
