"""Routes through one decoder that must agree."""

from small_models.decoder import Decoder

from pytest_modelhealth import model_health, parity, synthetic


@model_health(
    model=Decoder,
    inputs=synthetic.tokens(4, 16, vocab=64, labels="next"),
    compare=[parity.cached(), parity.accumulated(), parity.variant(lambda model: model.double())],
)
def test_decoder(): ...
