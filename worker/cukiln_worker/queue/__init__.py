"""Takes jobs from Redis, and reports on them."""
