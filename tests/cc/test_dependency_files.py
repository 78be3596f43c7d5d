"""A hit writes its own make rule, which must break its lines where the compiler would."""

import random
import subprocess

import pytest

from cukiln_compilers.cc.dependency_files import rule_of_clang, rule_of_gcc


@pytest.mark.parametrize(("compiler", "rule_of"), [("gcc", rule_of_gcc), ("clang", rule_of_clang)])
def test_a_rule_with_odd_names_is_the_compilers_own(compiler, rule_of, tmp_path):
    chance = random.Random(1)

    def word(letters, longest):
        return "".join(chance.choices(letters, k=chance.randint(1, longest)))

    for _ in range(30):
        headers = [f"h{number}{word('ab #$é漢', 14)}.h" for number in range(12)]
        targets = [word("abé漢", 30) for _ in range(chance.randint(1, 3))]
        for name in headers:
            (tmp_path / name).touch()
        (tmp_path / "main.c").write_text("".join(f'#include "{name}"\n' for name in headers))
        call = [compiler, "-MM", *(each for name in targets for each in ("-MT", name)), "main.c"]
        written = subprocess.check_output(call, cwd=tmp_path, text=True)
        assert rule_of(targets, ["main.c", *headers], False) == written
