"""The SQL record. All but the write buffer blocks, so call it from a thread."""
