from language_model import VOCAB, LanguageModel

from pytest_modelhealth import model_health, synthetic


@model_health(model=LanguageModel, inputs=synthetic.tokens(4, 16, vocab=VOCAB, labels="next"))
def test_language_model():
    """With --modelhealth, it must also match its baseline in __modelhealth__/."""
