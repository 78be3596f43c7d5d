"""SQL has threads of its own, so that a frozen database leaves asyncio's to the hits."""

import asyncio
import contextvars
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_Found = TypeVar("_Found")
_threads = ThreadPoolExecutor(thread_name_prefix="sql")


async def in_sql_thread(work: Callable[..., _Found], *arguments: object) -> _Found:
    call = functools.partial(work, *arguments)
    context = contextvars.copy_context()  # for the request's id in the log
    return await asyncio.get_running_loop().run_in_executor(_threads, context.run, call)
