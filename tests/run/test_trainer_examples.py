import pytest

from tests.support.paths import ROOT

STACKS = ROOT / "examples" / "stacks"


@pytest.mark.parametrize(
    ("stack", "libraries"),
    [
        ("script", []),
        ("gan", []),
        ("lightning_trainer", ["lightning.pytorch"]),
        (
            "lora_trainer",
            ["peft", "transformers.trainer", "transformers.models.llama.modeling_llama"],
        ),
        ("basicts_launcher", ["basicts.configs"]),
    ],
)
def test_the_healthy_program_passes_and_the_planted_bug_is_named(pytester, stack, libraries):
    for library in libraries:
        pytest.importorskip(library)  # imported here, since pytester drops what its run imports
    pytester.runpytest(STACKS / stack, "-p", "no:cacheprovider").assert_outcomes(passed=2)
