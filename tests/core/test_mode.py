import pytest

import cukiln
from cukiln import CompileOptions, Debug, Optimized
from cukiln_compilers.tileiras.request import flags_of
from cukiln_core.mode import MODES, with_debug_info, with_opt_level
from cukiln_core.requests import Assembly

pytestmark = pytest.mark.quick

OPTIMIZED = [mode for mode in MODES.values() if mode != Debug()]


def test_there_are_nine_modes_and_each_has_one_name():
    names = ["O0", "O0+line", "O1", "O1+line", "O2", "O2+line", "O3", "O3+line", "debug"]
    assert list(MODES) == names
    assert len(set(MODES.values())) == 9


def test_setters_on_debug():
    assert [with_opt_level(Debug(), n) for n in range(4)] == [Optimized(n, False) for n in range(4)]
    assert with_debug_info(Debug(), "none") == Optimized(3, False)
    assert with_debug_info(Debug(), "line") == Optimized(3, True)
    assert with_debug_info(Debug(), "full") == Debug()


@pytest.mark.parametrize("mode", OPTIMIZED)
def test_setters_on_optimized(mode):
    for level in range(4):
        assert with_opt_level(mode, level) == Optimized(level, mode.lineinfo)
    assert with_debug_info(mode, "none") == Optimized(mode.level, False)
    assert with_debug_info(mode, "line") == Optimized(mode.level, True)
    assert with_debug_info(mode, "full") == Debug()


def test_options_apply_in_order_and_leave_the_original_alone():
    plain = CompileOptions()
    assert plain.opt_level(1).debug_info("line").codegen == Optimized(1, True)
    assert plain.debug_info("full").opt_level(2).codegen == Optimized(2, False)
    assert plain.opt_level(2).debug_info("full").codegen == Debug()
    assert plain.opt_level(1).debug_info("full").debug_info("line").codegen == Optimized(3, True)
    assert plain.codegen == Optimized(3, True)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: Optimized(4, False),
        lambda: Optimized(True, False),
        lambda: Optimized(1, "yes"),
        lambda: CompileOptions().opt_level(-1),
        lambda: CompileOptions().opt_level("3"),
        lambda: CompileOptions().debug_info("lines"),
        lambda: CompileOptions().sanitize_memcheck("none"),
    ],
)
def test_a_bad_value_is_refused_where_it_is_written(mistake):
    with pytest.raises(cukiln.ConfigurationError):
        mistake()


def test_device_debug_above_level_zero_cannot_be_written_down():
    with pytest.raises(TypeError):
        Debug(level=1)
    with pytest.raises(AttributeError):
        Debug().level = 1
    assert not hasattr(CompileOptions, "device_debug")
    assert not hasattr(CompileOptions, "lineinfo")
    for mode in MODES.values():
        flags = " ".join(flags_of(Assembly("", "sm_90", mode, False)))
        assert ("--device-debug" in flags) == flags.endswith("--opt-level 0 --device-debug")
