import random

import pytest

from gpuviz.units import GIB, MIB, SECOND, format_duration, format_durations, format_size, format_sizes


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


def test_durations_in_one_sentence_get_the_digits_that_tell_them_apart():
    assert format_durations(120_300_000, 120_100_000, 200_000) == ["120.3 ms", "120.1 ms", "200 µs"]
    assert format_durations(90 * SECOND, 150 * SECOND, 90 * SECOND) == ["90 s", "2.5 min", "90 s"]


@pytest.mark.parametrize(("one", "several"), [(format_size, format_sizes), (format_duration, format_durations)])
def test_amounts_look_equal_only_if_they_are(one, several):
    choose = random.Random(0)
    for _ in range(2000):
        base = int(2 ** choose.uniform(0, 42))
        sizes = [base + int(2 ** choose.uniform(-2, 30)) for _ in range(3)]
        texts = several(*sizes)
        assert len(set(texts)) == len(set(sizes)) == len(set(zip(sizes, texts, strict=True)))
        if len(set(map(one, sizes))) == 3:
            assert texts == list(map(one, sizes))
