import pytest

from tests.support.paths import ROOT

STACKS = ROOT / "examples" / "stacks"


@pytest.mark.parametrize(
    ("stack", "library", "tests"),
    [
        ("hydra", "hydra.core", 2),
        ("lightning", "lightning.pytorch", 2),
        ("huggingface", "transformers.models.llama.modeling_llama", 2),
        ("basicts", "basicts.models.iTransformer", 3),
    ],
)
def test_the_healthy_model_passes_and_the_planted_bug_is_named(pytester, stack, library, tests):
    pytest.importorskip(library)  # imported here, since pytester drops what its run imports
    result = pytester.runpytest(STACKS / stack, "--modelhealth", "-p", "no:cacheprovider")
    result.assert_outcomes(passed=tests)
    assert result.ret == 0
