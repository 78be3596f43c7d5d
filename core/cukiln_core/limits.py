"""The limits that both ends of the protocol count on. docs/server.md lists them for users."""

MIB = 1 << 20

# The largest public kernel makes a 60 kB request and a 2 MB cubin.
MAX_REQUEST_BYTES = 8 * MIB
MAX_CUBIN_BYTES = 32 * MIB
MAX_VALUE_DEPTH = 32
MAX_JOB_LENGTH = 200
MAX_LISTED = 10_000

HEARTBEAT_SECONDS = 2.0
# Three missed heartbeats: the server is gone, not merely compiling.
SILENCE_SECONDS = 3 * HEARTBEAT_SECONDS
# Past this a client that has an assembler does better by running it.
QUEUE_SECONDS = 60.0
# Nobody waits longer for one request, whatever the other end says.
REQUEST_SECONDS = 900.0
