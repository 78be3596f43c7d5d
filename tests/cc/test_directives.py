import pytest

from cukiln_compilers.cc.directives import directives_of

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    "text",
    [
        "// __DATE__ and __has_include(X) and .incbin\n/* __TIME__\n#embed */",
        "#ifdef __has_include\n#endif\n#if defined(__has_include) && defined __has_include\n#endif",
        "#ifndef __has_include\n#define __has_include(x) 0\n#endif",
        "#define FMT_HAS_INCLUDE(x) __has_include(x)\n#if FMT_HAS_INCLUDE(<a>)\n#endif",
        "bool has_include(int x); int y = has_include(2);",
    ],
)
def test_a_mere_mention_is_no_obstacle(text):
    assert directives_of(text.encode()).obstacle is None


@pytest.mark.parametrize(
    "text",
    [
        'const char* url = "http://x"; const char* day = __DATE__;',
        "char quote = '\"'; int n = 1'000; const char* day = __DA\\\nTE__; // \"",
        '#  embed "data"',
        'asm(".include \\"more.s\\"");',
        "#define HAVE __has_include",
        "#define MY_HAS_INCLUDE(x) __has_include(WRAP(x))",
        "#if MY_HAS_INCLUDE(NAME)\n#endif",
        '#pragma GCC dependency "other"',
    ],
)
def test_what_no_list_of_headers_covers_is_an_obstacle(text):
    assert directives_of(text.encode()).obstacle


@pytest.mark.parametrize(
    ("text", "uses_its_path"),
    [
        ("#define CHECK(x) check((x), __FILE__, __LINE__)", False),
        ("report(__LINE__, __func__, __FILE__);", False),
        ("where = {__func__, __FILE__, static_cast<uint32_t>(__LINE__)};", False),
        ('out << __FILE__ << ":" << __LINE__;', False),
        ('puts("at " __FILE__ ":" TEXT(__LINE__));', False),
        ('char line[MAX_LINE]; fopen(__FILE__, "r");', True),
        ("log(__FILE__ + PREFIX_SIZE, __LINE__);", True),
        ('log(strstr(__FILE__, "src/"), __LINE__);', True),
        ("auto at = std::source_location::current();", True),
    ],
)
def test_only_a_path_that_is_reported_with_its_line_may_be_remapped(text, uses_its_path):
    assert directives_of(text.encode()).uses_its_path == uses_its_path
