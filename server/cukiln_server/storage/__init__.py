"""Where this server keeps entries: its memory, Redis and the durable store."""
