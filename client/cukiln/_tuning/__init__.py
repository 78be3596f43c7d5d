"""Shared tuning: one flow for the sweeps of every framework."""
