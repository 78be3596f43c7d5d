"""Takes jobs from the queue, and runs each compiler in a sandbox."""
