"""CPU storages that are made with no tensor, which torch does not take from the allocator that tensors use."""

import copy
import io
import pickle

import gpuviz

SIZE = 40_000


def makers():
    import torch

    tensor, zipped, legacy = torch.ones(SIZE // 4), io.BytesIO(), io.BytesIO()
    torch.save(tensor, zipped)
    torch.save(tensor, legacy, _use_new_zipfile_serialization=False)
    return [
        lambda: copy.deepcopy(tensor).untyped_storage(),
        lambda: pickle.loads(pickle.dumps(tensor)).untyped_storage(),
        lambda: torch.load(io.BytesIO(zipped.getvalue())).untyped_storage(),
        lambda: torch.load(io.BytesIO(legacy.getvalue()), weights_only=False).untyped_storage(),
        lambda: torch.UntypedStorage(SIZE),
        lambda: torch.UntypedStorage().resize_(SIZE),
        lambda: torch.UntypedStorage.from_buffer(bytes(SIZE), dtype=torch.uint8),
        lambda: tensor.untyped_storage().clone(),
    ]


def make_storages():
    ways, found = makers(), []
    for shapes in (None, False):  # The second recording also shows that the first one's end broke nothing.
        with gpuviz.record(cpu=True, shapes=shapes) as session:
            kept = [make() for make in ways]
        live = {row["address"]: row for row in session.allocations().to_pylist() if row["freed_at"] is None}
        found.append([[live[each.data_ptr()][column] for column in ("requested", "line")] for each in kept])
    return found, [[SIZE, make.__code__.co_firstlineno] for make in ways]


def test_each_is_recorded_with_its_line(computing):
    found, expected = computing.call(make_storages)
    assert found == [expected] * 2


def free_storages():
    ways = makers()
    with gpuviz.record() as session:
        for make in ways:
            make()
        outlives_the_recording = ways[0]()
    rows = [row for row in session.allocations().to_pylist() if row["requested"] == SIZE]
    outlives_the_recording.resize_(2 * SIZE)
    return [row["freed_at"] is None for row in rows]


def test_each_is_seen_to_be_freed(cpu):
    assert cpu.call(free_storages) == [False] * 8 + [True]
