"""The allow-lists of flags that name no file. Such a flag is in the key as it was given.

A flag belongs here only if it makes the compiler read no other file and write no other output.
"""

import re

_FEATURES = """
    PIC PIE pic pie plt common exceptions rtti openmp openmp-simd permissive concepts coroutines
    char8_t builtin(-\\w+)? freestanding hosted wrapv trapv asm gnu89-inline gnu-unique
    ms-extensions signed-char unsigned-char short-enums short-wchar sized-deallocation
    aligned-new(=\\d+)? threadsafe-statics operator-names elide-constructors implicit-templates
    use-cxa-atexit lifetime-dse check-new access-control declspec lax-vector-conversions(=\\w+)?
    visibility=\\w+ visibility-inlines-hidden semantic-interposition tls-model=[\\w-]+ ident
    abi-version=\\d+ abi-compat-version=\\d+ function-sections data-sections addrsig
    strict-aliasing strict-overflow strict-enums strict-flex-arrays(=\\d)? omit-frame-pointer
    delete-null-pointer-checks optimize-sibling-calls unwind-tables asynchronous-unwind-tables
    non-call-exceptions stack-protector(-\\w+)? stack-clash-protection cf-protection(=\\w+)?
    trivial-auto-var-init=\\w+ zero-call-used-regs=[\\w-]+ zero-initialized-in-bss
    fast-math math-errno trapping-math rounding-math signed-zeros finite-math-only
    associative-math reciprocal-math unsafe-math-optimizations signaling-nans cx-limited-range
    fp-contract=\\w+ excess-precision=\\w+ float-store merge-constants merge-all-constants
    inline(-[a-z-]+)?(=\\d+)? unroll(-all)?-loops peel-loops unswitch-loops tree-[a-z-]+ ipa-[a-z-]+
    vectorize slp-vectorize vect-cost-model=[\\w-]+ align-[a-z]+(=[\\d:]+)? gcse jump-tables
    devirtualize schedule-insns2? reorder-[a-z-]+ var-tracking(-assignments)? standalone-debug
    limit-debug-info debug-types-section eliminate-unused-debug-\\w+ lto-odr-type-merging
    fat-lto-objects gnu-keywords stack-check ext-numeric-literals prefetch-loop-arrays
    canonical-system-headers concepts-diagnostics-depth=\\d+
    template-depth[=-]\\d+ template-backtrace-limit=\\d+ constexpr-[a-z-]+=\\d+ bracket-depth=\\d+
    max-errors=\\d+ error-limit=\\d+ message-length=\\d+ color-diagnostics caret-diagnostics
    diagnostics-color(=\\w+)? diagnostics-show-[a-z-]+ diagnostics-urls=\\w+ show-column
    track-macro-expansion(=\\d)? exec-charset=[\\w-]+ random-seed=\\w+
"""
_DEBUG_INFO = r"-g([1-3]|gdb[0-3]?|dwarf(-\d)?|line-tables-only)?"

GCC_DEBUG_INFO = re.compile(_DEBUG_INFO)
# These put paths in the output where no prefix map reaches them.
GCC_SHOWING_PATHS = re.compile(r"-fsanitize=[a-z,-]+|-flto(=\w+)?")
# These may change the folders that the compiler searches, or what "native" stands for.
GCC_MACHINE = re.compile(
    r"-m(?!llvm|odule)[\w.+=,-]+|-nostdinc(\+\+)?|-stdlib=[\w+]+|--target=[\w.-]+"
)
GCC = re.compile(
    rf"-f(no-)?({'|'.join(_FEATURES.split())})|-fno-(lto|sanitize[a-z,=-]+)|{_DEBUG_INFO}|-g0"
    # The scan for directives reads only character sets that extend ASCII.
    r"|-finput-charset=(?i:utf-?8|latin-?\d|iso-?8859-\d+|(cp|windows-)125\d)"
    r"|-Wa(,--(noexecstack|execstack|gdwarf-?\d|no-warn)|,-m[\w=-]+)+"
    r"|-g(no-)?(record-gcc-switches|column-info|strict-dwarf)|-gz(=\w+)?"
    r"|-O([0-3szg]|fast)?|--?std=[\w+:]+|-W[^,/]*|-Wp(,-[DU][^,]+)+|--param=[\w-]+=\w+"
    r"|-(w|ansi|pedantic|pedantic-errors|pthread|pipe|trigraphs|Qunused-arguments)"
    r"|-(shared|rdynamic|s|pie|no-pie|static-libgcc|static-libstdc\+\+|nostdlib|nodefaultlibs)"
)
LINKER = re.compile(
    r"-O\d|--?(no-)?(as-needed|gc-sections|undefined|whole-archive)|--allow-shlib-undefined"
    r"|--(en|dis)able-new-dtags|-Bsymbolic(-functions)?|-B(static|dynamic)|--build-id(=sha1|=md5|=none)?"
    r"|--hash-style=\w+|--sort-common|--strip-\w+|-[sS]|--exclude-libs=\w+|-z\w+|--?soname=.+"
    r"|--?rpath=.+"
)
LINKER_WITH_A_VALUE = ("-rpath", "-soname", "-z", "--exclude-libs")

NVCC_SWITCHES = re.compile(
    r"--?(expt-relaxed-constexpr|(expt-)?extended-lambda|use_fast_math|allow-unsupported-compiler"
    r"|w|disable-warnings|restrict|W[a-z-]+|res-usage|resource-usage|extra-device-vectorization"
    r"|no-compress|m64|noeh|no-exceptions|(no-)?display-error-number|keep-device-functions"
    r"|shared|ewp|extensible-whole-program|O[0-3])"
)
NVCC_WITH_A_VALUE = re.compile(
    r"--?(std|O|optimize|code|gpu-code|maxrregcount|ftz|prec-div|prec-sqrt|fmad|default-stream"
    r"|Werror|diag-(error|suppress|warn)|static-global-template-stub|cudart|cudadevrt|dopt|m"
    r"|device-entity-has-hidden-visibility|ftemplate-backtrace-limit|ftemplate-depth|machine"
    r"|compress-mode|split-compile(-extended)?|Ofc|Ofast-compile|frandom-seed|fmax-errors"
    r"|brief-diag(nostics)?|jtd|jump-table-density|device-stack-protector)"
)
# What nvcc may pass on to each of its tools.
PTXAS = re.compile(
    r"-v|-O[0-3]|-w|--?(verbose|Werror|warning-as-error|disable-warnings|warn-[a-z-]+"
    r"|suppress-[a-z-]+|disable-optimizer-constants)|--?(register-usage-level|regUsageLevel"
    r"|maxrregcount|opt-level|dlcm|dscm|def-load-cache|def-store-cache|fmad"
    r"|allow-expensive-optimizations|split-compile)=\w+"
)
FATBINARY = re.compile(r"--?compress-all|--?compress(-mode|-level)?=\w+")
CUDAFE = re.compile(r"--diag_(suppress|warning|error|remark)=\w+|--display_error_number")
