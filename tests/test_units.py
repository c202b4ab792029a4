import random

import pytest

from gpuviz.units import GIB, MIB, format_size, format_sizes


@pytest.mark.parametrize(
    ("sizes", "texts"),
    [
        ((27 * GIB, 24 * GIB), ["27 GiB", "24 GiB"]),
        ((24 * GIB, 24 * GIB), ["24 GiB", "24 GiB"]),
        ((24 * GIB + 20 * MIB, 24 * GIB, GIB + MIB), ["24.02 GiB", "24 GiB", "1 GiB"]),
        ((1000 * MIB + 400_000, 1000 * MIB), ["1,000.4 MiB", "1,000 MiB"]),
        ((24 * GIB + 512, 24 * GIB), ["25,769,804,288 B", "25,769,803,776 B"]),
    ],
)
def test_sizes_in_one_sentence_get_the_digits_that_tell_them_apart(sizes, texts):
    assert format_sizes(*sizes) == texts


def test_sizes_look_equal_only_if_they_are():
    choose = random.Random(0)
    for _ in range(2000):
        base = int(2 ** choose.uniform(0, 42))
        sizes = [base + int(2 ** choose.uniform(-2, 30)) for _ in range(3)]
        texts = format_sizes(*sizes)
        assert len(set(texts)) == len(set(sizes)) == len(set(zip(sizes, texts, strict=True)))
        if len(set(map(format_size, sizes))) == 3:
            assert texts == list(map(format_size, sizes))
