"""A whole framework in one folder. A test copies it beside the real ones, and registers it."""

from enum import StrEnum


class ToyReason(StrEnum):
    RANDOM = "the toy text is random"
