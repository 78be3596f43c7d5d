"""How a server or a worker writes its log."""

import json
import logging
import os
from datetime import UTC, datetime

from cukiln_core.setting_formats import choice


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        line = f"{self.formatTime(record)} {record.name}: {record.message}"
        request_id = getattr(record, "request_id", "")
        return f"{line} [{request_id}]" if request_id else line


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        members = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            "request_id": getattr(record, "request_id", "") or None,
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            members["exception"] = self.formatException(record.exc_info)
        return json.dumps(members)


def log_to_stderr() -> None:
    handler = logging.StreamHandler()
    is_json = choice(os.environ, "CUKILN_LOG_FORMAT", ("text", "json")) == "json"
    handler.setFormatter(_Json() if is_json else _Text())
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    level = choice(os.environ, "CUKILN_LOG_LEVEL", ("warning", "info", "debug")) or "warning"
    # Only ours: Docket would log each job's arguments.
    logging.getLogger("cukiln").setLevel(level.upper())
