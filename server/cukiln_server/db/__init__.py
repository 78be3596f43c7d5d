"""The SQL record. All of it but the write buffer blocks, so call it from a thread."""
