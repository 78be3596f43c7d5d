"""A worker that starts again reads NVRTC's files only if they have changed."""

import os

import pytest

from cukiln_compilers.nvrtc.compiler import NVRTC
from cukiln_worker.build import Builder
from cukiln_worker.inspections import inspect_once

pytestmark = pytest.mark.quick


@pytest.fixture
def toolkit(tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/libnvrtc.so.13").write_text("the library")
    (tmp_path / "include").mkdir()
    (tmp_path / "include/a.h").write_bytes(b"#include <b\xe9.h>\n")
    return NVRTC.find_in(str(tmp_path))


def start(toolkit, folder):
    return inspect_once(Builder(NVRTC, toolkit, None, None), folder)


def test_unchanged_files_are_not_read_again(toolkit, tmp_path):
    first = start(toolkit, tmp_path / "kept")
    builder = Builder(NVRTC, toolkit, None, None)
    os.unlink(toolkit.program)  # after its stamp was taken, so that only a read would notice
    assert inspect_once(builder, tmp_path / "kept") == first


def test_an_edit_that_keeps_the_size_and_the_time_is_seen(toolkit, tmp_path):
    first, before = start(toolkit, tmp_path / "kept"), (header := tmp_path / "include/a.h").stat()
    while header.stat().st_ctime_ns == before.st_ctime_ns:
        header.write_bytes(b"#include <c\xe9.h>\n")
        os.utime(header, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert start(toolkit, tmp_path / "kept") == NVRTC.inspect(toolkit) != first


def test_a_damaged_result_or_an_unusable_folder_costs_only_time(toolkit, tmp_path):
    right, kept = start(toolkit, tmp_path / "kept"), tmp_path / "kept/nvrtc"
    whole = kept.read_bytes()
    for damaged in (b"", whole[:-9], whole.replace(b"a.h", b"z.h")):
        kept.write_bytes(damaged)
        assert (start(toolkit, tmp_path / "kept"), kept.read_bytes()) == (right, whole)
    assert start(toolkit, kept / "below a file") == right
