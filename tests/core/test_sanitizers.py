"""The ring and the core under ThreadSanitizer, and under AddressSanitizer with checks for undefined behaviour."""

import platform
import shutil
import subprocess
from pathlib import Path

import pytest
from processes import ROOT, missing


@pytest.mark.parametrize(
    ("program", "sanitizer"),
    [
        ("ring_stress", "thread"),
        ("ring_stress", "address,undefined"),
        pytest.param("core_stress", "address,undefined", marks=pytest.mark.release),
        pytest.param("core_stress", "thread", marks=pytest.mark.release),
    ],
)
def test_no_sanitizer_objects(tmp_path, program, sanitizer):
    if not shutil.which("g++"):
        missing("g++")
    flags = ["-std=c++17", "-O1", f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all", "-D_GLIBCXX_ASSERTIONS"]
    source, binary = Path(__file__).with_name(f"{program}.cpp"), tmp_path / program
    subprocess.run(["g++", *flags, f"-I{ROOT / 'gpuviz'}", source, "-o", binary, "-pthread"], check=True)
    # Older sanitizers cannot map their shadow memory under a new kernel's address randomisation.
    fixed = ["setarch", platform.machine(), "-R"]
    launcher = fixed if shutil.which("setarch") and not subprocess.run([*fixed, "true"]).returncode else []
    done = subprocess.run([*launcher, binary], capture_output=True, text=True, env={"ASAN_OPTIONS": "detect_leaks=0"})
    assert (done.returncode, done.stdout, done.stderr) == (0, "sound\n", "")
