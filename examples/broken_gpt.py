"""This test fails, to show a failure. It runs only when named: pytest examples/broken_gpt.py"""

from small_models.gpt import GPT, Block

from pytest_modelhealth import model_health, synthetic


class CachingBlock(Block):
    """Keeps its output for a dashboard, and by mistake passes on the detached copy."""

    def forward(self, x):
        self.cached = super().forward(x).detach()
        return self.cached


def gpt_with_a_cache():
    model = GPT(layers=6, width=64)
    model.blocks[1] = CachingBlock(width=64, heads=4)
    return model


@model_health(model=gpt_with_a_cache, inputs=synthetic.tokens(4, 32, vocab=256, labels="next"))
def test_gradients_reach_every_block(health):
    assert 1e-4 < health.grad_norm("blocks.*") < 10
