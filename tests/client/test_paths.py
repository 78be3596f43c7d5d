import pytest

import cukiln
from cukiln_compilers.paths import FileNames
from cukiln_core.setting_formats import parse_path_map

pytestmark = pytest.mark.quick


@pytest.fixture
def tree(tmp_path):
    packages = (
        "repo",
        "repo/src",
        "repo/python/package",
        "repo/python/namespace/inner",
        "app/package",
    )
    projects = ("repo/.git/HEAD", "repo/inner/pyproject.toml", "other/pyproject.toml")
    for marker in (*projects, *(f"{package}/__init__.py" for package in packages)):
        (tmp_path / marker).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / marker).touch()
    return tmp_path


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("repo/src/ops/k.py", "ops/k.py"),
        ("repo/python/package/plain/k.py", "package/plain/k.py"),
        ("repo/python/namespace/inner/k.py", "inner/k.py"),
        ("repo/tests/k.py", "tests/k.py"),
        ("repo/ipykernel_77/123.py", "123.py"),
        ("app/package/k.py", "package/k.py"),
        ("site-packages/src/k.py", "src/k.py"),
        ("repo/inner/ops/k.py", "ops/k.py"),
        ("repo/.venv/lib/python3.12/site-packages/gym/k.py", "gym/k.py"),
        ("loose/folder/k.py", "k.py"),
    ],
)
def test_a_path_is_relative_to_its_root(tree, path, name):
    assert FileNames(parse_path_map("")).name(str(tree / path)) == name


def test_the_project_name_is_known_where_it_is_another(tree):
    names = FileNames(parse_path_map(""))
    assert (names.project_name(str(tree / "repo/tests/k.py")), names.has_project_names) == (
        "tests/k.py",
        False,
    )
    assert (names.project_name(str(tree / "repo/src/k.py")), names.has_project_names) == (
        "src/k.py",
        True,
    )


def test_two_files_never_get_one_name(tree):
    names = FileNames(parse_path_map(""))
    first, second = str(tree / "repo/k.py"), str(tree / "other/k.py")
    assert [names.name(path) for path in (first, second, first)] == ["k.py", second, "k.py"]


def test_pairs_match_whole_folders_and_come_before_the_default(tree):
    names = FileNames(parse_path_map(f"{tree}/repo/sr=/wrong:{tree}/repo/src/=/build"))
    assert names.name(str(tree / "repo/src/ops/k.py")) == "/build/ops/k.py"
    assert names.name(str(tree / "repo/tests/k.py")) == "tests/k.py"


def test_off_keeps_real_paths(tree):
    assert FileNames(parse_path_map("OFF")).name(str(tree / "repo/k.py")) == str(tree / "repo/k.py")


@pytest.mark.parametrize("text", ["on", "relative=/x", "/a=/b:/c"])
def test_a_malformed_map_names_the_variable(text):
    with pytest.raises(cukiln.ConfigurationError, match="CUKILN_PATH_MAP"):
        parse_path_map(text)
