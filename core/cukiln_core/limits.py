"""The limits that both ends of the protocol count on. The manual lists them for users."""

MIB, GIB = 1 << 20, 1 << 30

# The largest public kernel makes a 60 kB request and a 2 MB cubin.
MAX_REQUEST_BYTES = 8 * MIB
MAX_OUTPUT_BYTES = 32 * MIB
MAX_RESULT_BYTES = 3 * MAX_OUTPUT_BYTES
# More than this is hashed, parsed or unpacked away from an event loop.
MAX_BYTES_ON_A_LOOP = MIB // 2
# The body of an upload: a request, and an entry whose outputs are within MAX_OUTPUT_BYTES.
MAX_UPLOAD_BYTES = MAX_REQUEST_BYTES + MAX_OUTPUT_BYTES + MIB
MAX_UPLOADED_HEADER_BYTES = MIB  # most of it is the compiler's log
MAX_UPLOADED_SECONDS = 86_400  # the longest compile that an upload may claim
MAX_VALUE_DEPTH = 32
MAX_JOB_LENGTH = 200
MAX_FAILURE_CHARACTERS, MAX_REPORTED_FAILURES = 16_000, 20
MAX_REPORTED_FALLBACKS = 1000  # a report describes these, and only counts any more
MAX_ADVICE_CHARACTERS = 500
MAX_RUN_COMPILES = 2000  # the page of a `cukiln run` shows no more
MAX_LISTED = 10_000
# What one prefetch may bring, and so what a client holds in memory of it.
MAX_PREFETCH_BYTES = 64 * MIB
# A client names each key that it holds by this many hex digits.
HELD_DIGITS, MAX_HELD_KEYS = 8, 100_000

DEFAULT_PORT = 8470
# A client uses the server's toolchain this long without asking again, so a purge takes as long.
TOOLCHAIN_TTL_SECONDS = 300

CONNECT_SECONDS = 2.0
HEARTBEAT_SECONDS = 2.0
# After three missed heartbeats the server is gone, and not merely compiling.
SILENCE_SECONDS = 3 * HEARTBEAT_SECONDS
# A client's lease on a key ends if it is not renewed for this long. Waiters can then take over
# well within their budget.
LEASE_SECONDS = 5.0
RENEWAL_SECONDS = 1.0
# The time that a program with its own compiler may lose by waiting for the cache, in all.
WAIT_BUDGET_SECONDS = 12.0
# A server that asks for a longer pause is treated as having no room.
MAX_RETRY_AFTER_SECONDS = 60
# Nobody waits longer for one request, whatever the other end says.
REQUEST_SECONDS = 900.0
