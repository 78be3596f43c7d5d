"""Turns a miss into jobs, once, and sees them through."""
