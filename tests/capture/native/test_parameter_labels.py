from gpuviz.capture.native.parameter_labels import _Optimizers


def make_optimizers_one_by_one():
    import torch

    parameters = [torch.nn.Parameter(torch.ones(1))]
    made = [torch.optim.SGD(parameters)]  # The first one imports much, which changes many reference counts.
    found, counts = _Optimizers(torch.optim.Optimizer), []
    for name in ("SGD", "Adam", "SGD"):
        assert not found.may_have_changed
        made.append(getattr(torch.optim, name)(parameters))
        counts.append(len(found.current()))
    return counts


def test_each_new_optimizer_is_noticed(cpu):
    assert cpu.call(make_optimizers_one_by_one) == [2, 3, 4]
