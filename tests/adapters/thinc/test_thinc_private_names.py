"""What the package assumes of Thinc's private names."""

import numpy as np
from thinc.api import Linear, PyTorchWrapper
from thinc.layers import linear
from torch import nn

from pytest_modelhealth.adapters.thinc import private


def test_a_layer_has_its_function_and_a_wrapper_its_module():
    module = nn.Linear(1, 1)
    assert private.forward_of(Linear()) is linear.forward
    assert private.wrapped_modules(PyTorchWrapper(module)) == [module]


def test_a_gradient_can_be_dropped():
    layer = Linear(1, 1).initialize()
    layer.inc_grad("b", np.ones(1, "f"))
    private.drop_gradient(layer, "b")
    assert not layer.has_grad("b")


def test_a_layer_is_put_back():
    layer = Linear(1, 1).initialize()
    with private.preserved(layer):
        layer.get_param("b")[:] = 7
        layer.inc_grad("b", np.ones(1, "f"))
        layer.attrs["seen"] = True
    assert (layer.get_param("b").tolist(), layer.has_grad("b"), layer.attrs) == ([0], False, {})
