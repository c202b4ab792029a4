"""Both shims compile with no warning under -Wall -Wextra. This reads what the cached build's compiler printed."""

import pytest

from gpuviz.capture.native import build, toolchain


@pytest.mark.parametrize("library", ["built_tracker", "built_hooks"])
def test_the_compiler_had_nothing_to_say(request, library):
    printed = request.getfixturevalue(library).with_suffix(".log").read_text(encoding="utf-8")
    assert not printed, printed


def test_a_warning_is_kept_and_never_fails_a_users_build(tmp_path, monkeypatch, built_tracker):
    monkeypatch.setenv("CXX", " ".join([*toolchain.compiler(), "-Werror"]))
    (source := tmp_path / "warns.cpp").write_text("int first(int used, int unused) { return used; }")
    assert "unused-parameter" in build.run_compiler(["-c", source, "-o", tmp_path / "warns.o"])
