"""An install follows pip's settings for reaching packages, and no others."""

import os
import zipfile

import pytest

from cukiln_worker.toolchains.download import download, downloaded


@pytest.mark.parametrize("where", ["variables", "named file", "user's file"])
def test_settings_for_the_machines_own_environment_do_not_break_an_install(
    tmp_path, monkeypatch, where
):
    with zipfile.ZipFile(tmp_path / "triton-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("triton/__init__.py", "")
        for name, text in {
            "METADATA": "Metadata-Version: 2.1\nName: triton\nVersion: 1.0\n",
            "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            "RECORD": "",
        }.items():
            wheel.writestr(f"triton-1.0.dist-info/{name}", text)
    (pins := tmp_path / "pins.txt").write_text("triton==2.0\n")
    settings = dict.fromkeys(("user", "require-hashes", "dry-run", "no-index"), "1")
    settings |= dict.fromkeys(("prefix", "root", "target"), tmp_path / "elsewhere")
    settings |= {"constraint": pins, "requirement": pins, "python-version": "2.7"}
    settings |= {"no-binary": ":all:", "find-links": tmp_path}
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    if where == "variables":
        for name, text in settings.items():
            monkeypatch.setenv(f"PIP_{name.upper().replace('-', '_')}", str(text))
    else:
        lines = "".join(f"{name} = {text}\n" for name, text in settings.items())
        (file := tmp_path / "pip/pip.conf").parent.mkdir()
        file.write_text(f"[install]\n{lines}[global]\nfind-links = {tmp_path}/overridden\n")
        named = (
            ("PIP_CONFIG_FILE", file) if where == "named file" else ("XDG_CONFIG_HOME", tmp_path)
        )
        monkeypatch.setenv(named[0], str(named[1]))
    (staging := tmp_path / "staging").mkdir()
    assert (download(["triton==1.0"], staging) / "triton/__init__.py").exists()
    assert downloaded(staging) == "triton==1.0" and not (tmp_path / "elsewhere").exists()
