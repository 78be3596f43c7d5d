"""Answers clients from the cache, schedules what is missing, and keeps the record."""
