"""Size limits for responses and attachments."""

MIB = 1024 * 1024
MAX_EVENT_BYTES = 16 * MIB
MAX_RESPONSE_BYTES = 64 * MIB
MAX_ATTACHMENT_BYTES = 64 * MIB
MAX_ERROR_BODY_BYTES = 64 * 1024

# Added to the size of each delta and each line, so that an unbounded stream of small ones also reaches a limit.
DELTA_OVERHEAD_BYTES = 32
