"""What the reader has chosen to see: one period, some filters, and a page of a list."""

import re
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import sqlalchemy as sa

from cukiln_core.errors import ConfigurationError
from cukiln_server.db.rollups import DAY, HOUR
from cukiln_server.db.tables import FACETS, Row, begins, rows_of
from cukiln_server.db.usage import KEPT_MINUTES

# The minutes in each step, and how many steps there are.
PERIODS = {
    "minute": (1, 1),
    "hour": (1, 60),
    "day": (HOUR, 24),
    "month": (DAY, 30),
    "all": (DAY, 0),
}
MAX_COUNTED = 10_000
_MAX_TEXT = 500
_NEXT_SPAN = {1: HOUR, HOUR: DAY}


class View(NamedTuple):
    span: int
    first: int  # minute
    end: int  # the minute after the last
    filters: dict[str, str]  # by facet. An empty value selects what has none
    more: Mapping[str, str]  # all of the query, for what only one list takes
    offset: int
    size: int
    is_widened: bool  # to one longer step, since its own are no longer kept

    @classmethod
    def of(cls, query: Mapping[str, str], size: int = 50) -> "View":
        """Parses a query. Raises ConfigurationError."""
        if (period := query.get("period", "day")) not in PERIODS:
            raise ConfigurationError(f"The period must be one of {', '.join(PERIODS)}.")
        if any("\0" in text or len(text) > _MAX_TEXT for text in query.values()):
            raise ConfigurationError(f"A filter may have up to {_MAX_TEXT} characters, and no NUL.")
        span, steps = PERIODS[period]
        last = (_number(query, "until", int(time.time()) + 1) - 1) // 60
        while span < DAY and last - steps * span < time.time() // 60 - KEPT_MINUTES[span]:
            span, steps = _NEXT_SPAN[span], 1
        end, is_widened = (last // span + 1) * span, span != PERIODS[period][0]
        filters = {facet: query[facet] for facet in FACETS if facet in query}
        offset = (max(1, _number(query, "page", 1)) - 1) * size
        first = end - steps * span if steps else 0
        return cls(span, first, end, filters, query, offset, size, is_widened)

    def during(self, seconds: sa.ColumnElement[float]) -> sa.ColumnElement[bool]:
        return (seconds >= 60.0 * self.first) & (seconds < 60.0 * self.end)

    def matching(self, columns: Any, but: tuple[str, ...] = ()) -> list[sa.ColumnElement[bool]]:
        """Gives the filters as conditions, on a table that has a column for each."""
        wanted = ((facet, value) for facet, value in self.filters.items() if facet not in but)
        return [has_value(_column(columns, facet), facet, value) for facet, value in wanted]

    def page(self, connection: sa.Connection, query: Any, *order: Any) -> Row:
        """Gives one page of a query's rows, and their total.

        Counting stops just over MAX_COUNTED, or at the end of a later page.
        """
        most = max(MAX_COUNTED, self.offset + self.size) + 1
        ones = query.with_only_columns(sa.literal_column("1"), maintain_column_froms=True)
        total = connection.scalar(
            sa.select(sa.func.count()).select_from(ones.limit(most).subquery())
        )
        rows = rows_of(connection, query.order_by(*order).offset(self.offset).limit(self.size))
        return self.paged(rows, total or 0) | {"is_cut": total == most}

    def paged(self, rows: list[Row], total: int) -> Row:
        return {"rows": rows, "total": total, "offset": self.offset, "size": self.size}


def has_value(column: Any, facet: str, value: str) -> sa.ColumnElement[bool]:
    """Gives the condition that a facet has this value.

    A toolchain is shown by the start of its identity, so that is enough.
    """
    is_a_start = facet == "toolchain" and re.fullmatch("[0-9a-f]{8,63}", value)
    return begins(column, value) if is_a_start else column == value


def _column(columns: Any, facet: str) -> Any:
    return columns.assembler if facet == "toolchain" and "assembler" in columns else columns[facet]


def _number(query: Mapping[str, str], name: str, default: int) -> int:
    if not (text := query.get(name, str(default))).isdecimal() or len(text) > 10:
        raise ConfigurationError(f"`{name}` in the address must be a number.")
    return int(text)
