"""Talks to the server for a program. A local hit imports none of this until it reports."""
