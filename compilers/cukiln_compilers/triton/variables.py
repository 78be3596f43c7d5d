"""The environment variables that Triton's stages read, by what cuKiln does about them.

Triton itself lists those that change its output. Any of them that is not KEYED keeps a compile
local. A test traces a compile, and fails if it reads a variable that is accounted for nowhere.
"""

from cukiln_compilers.variables import NOT_KEYED

# They are in the key, and a worker sets them. None names a file, prints or loads code.
KEYED = frozenset(
    {
        *("ALLOW_LHS_TMEM_LAYOUT_CONVERSION", "TRITON_PREFER_TMEM_16x256_LAYOUT"),
        *("DISABLE_LLVM_OPT", "DISABLE_MMA_V3", "DISABLE_MMA_V5", "DISABLE_PTXAS_OPT"),
        *("TRITON_DEFAULT_FP_FUSION", "TRITON_FORCE_DISABLE_FP_FUSION", "TRITON_F32_DEFAULT"),
        *("MLIR_DISABLE_MULTITHREADING", "TRITON_DISABLE_LINE_INFO"),
    }
)
MODE_VARIABLES = ("DISABLE_PTXAS_OPT", "TRITON_DISABLE_LINE_INFO")
# These keep a compile local too, though Triton's own list lacks them in some or all releases.
LOCAL = (
    *NOT_KEYED["assembler"],
    *("DUMP_KNOBS_TO_FILE", "TRITON_REPRODUCER_PATH"),
    *("TRITON_PASS_PLUGIN_PATH", "TRITON_PLUGIN_PATHS"),
)
# The same settings, which a program may also make in Python: each group and its knobs.
LOCAL_KNOBS = {
    "compilation": (
        *("override", "dump_ir", "dump_ir_extract_di_local_variables"),
        *("use_ir_loc", "enable_asan", "instrumentation_mode"),
    ),
    "nvidia": ("dump_nvptx", "dump_ptxas_log", "mock_ptx_version"),
}
