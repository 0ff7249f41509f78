"""Files as people save them, and the limits on them."""

import codecs
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pytest_modelhealth import ModelHealthError
from pytest_modelhealth.spec.config.formats import PARSERS, parse
from tests.support.configs import build, write

SAMPLES = {
    "toml": '# é\n[model]\n_target_ = "torch.nn.LayerNorm"\nnormalized_shape = 1_000\neps = 1e-3\n',
    "yaml": "# é\nmodel:\n  _target_: torch.nn.LayerNorm\n  normalized_shape: 1_000\n  eps: 1e-3\n",
    "json": '{"é": 1,\n"model": {"_target_": "torch.nn.LayerNorm",\n'
    '"normalized_shape": 1_000, "eps": 1e-3}}',
}
SAVED_AS = {
    "utf-8": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-16-unmarked": lambda text: text.encode("utf-16-le"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
}


@pytest.mark.parametrize("saved_as", SAVED_AS)
@pytest.mark.parametrize("suffix", SAMPLES)
def test_every_way_of_saving_gives_the_same_model(suffix, saved_as):
    path = Path(f"mon modèle.{suffix.upper()}")
    path.write_bytes(SAVED_AS[saved_as](SAMPLES[suffix]))
    model = build(path)
    assert (model.normalized_shape, model.eps) == ((1000,), 0.001)


LINEAR = "model:\n  _target_: torch.nn.Linear\n  in_features: 2\n"
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(40))
REFUSED = [
    ("toml", "a = 1\na = 2\n", "line 2: duplicate key"),
    ("toml", "[a]\nb = 1\n[a]\n", "line 3: duplicate key"),
    ("yaml", "a: 1\nb: 1\na: 2\n", "line 3: duplicate key 'a'"),
    ("json", '{"a": {"a": 1},\n"b": "a:",\n"a": 2}', 'line 3: duplicate key "a"'),
    ("toml", "a = 1\nlr = 0,001\n", "line 2: .*decimal point, not a comma"),
    ("json", '{\n"lr": 0,001}', "line 2: .*decimal point, not a comma"),
    ("yaml", "a: 1\nb: {lr: 0,001}\n", "line 2: a decimal comma"),
    ("yaml", f"{LINEAR}  out_features: 1,5\n", "line 4: 1,5 .*decimal comma"),
    ("yaml", f"{LINEAR}  out_features: 010\n", "line 4: 010 .*octal"),
    ("yaml", f"{LINEAR}  out_features: 1:30\n", "line 4: 1:30 .*base 60"),
    ("yaml", f"{LINEAR}  out_features: no\n", "line 4: no .*true or false"),
    ("yaml", f"{LINEAR}  out_features: ???\n", "line 4: .*needs a value"),
    ("yaml", "model:\n\t_target_: x\n", "line 2: YAML allows no tabs"),
    ("yaml", "model:\n\u00a0\u00a0_target_: x\n", "line 2: .*no-break"),
    ("yaml", "a: 1\nb: [1\nc: 2\n", "line 3: invalid YAML.*begins on line 2"),
    ("yaml", "a: 1\nb: \x07\n", "line 2: .*control characters"),
    ("yaml", "a: !!python/object/apply:os.getcwd []\n", "line 1: the tag"),
    ("yaml", "a: &a [*a]\n", "contains itself"),
    ("yaml", BOMB, "aliases expanded"),
    ("yaml", "a: " + "[" * 100_000, "nested more than 64"),
    ("json", "[" * 100_000, "nested more than 64"),
    ("toml", "a = " + "[" * 100_000, "nested more than 64"),
    ("toml", "a." * 100_000 + "a = 1", "nested more than 64"),
    ("json", '{"a": 1' + "0" * 5000 + "}", "cannot be read"),
    ("toml", "#" * 2**22 + "\n", "too large"),
    ("json", "", "is empty"),
    ("yaml", "- 1\n", "holds a list"),
    ("yaml", "width: 1\n", "names no model"),
    ("ini", "[model]\n", "no known format"),
]


@pytest.mark.parametrize(("suffix", "text", "message"), REFUSED, ids=range(len(REFUSED)))
def test_a_bad_file_is_refused_with_its_place_and_cause(suffix, text, message):
    Path(f"net.{suffix}").write_text(text, encoding="utf-8")
    with pytest.raises(ModelHealthError, match=f"net.{suffix}.*{message}"):
        build(f"net.{suffix}")


def test_another_encoding_is_not_guessed():
    Path("net.toml").write_bytes("a = 1\n# café\n".encode("cp1252"))
    with pytest.raises(ModelHealthError, match=r"line 2: .*Save the config as UTF-8"):
        build("net.toml")


def test_a_missing_file_suggests_its_neighbour():
    write("net.yaml", LINEAR)
    with pytest.raises(ModelHealthError, match=r"net.yml does not exist. Did you mean 'net.yaml'"):
        build("net.yml")


def test_an_ambiguous_value_matters_only_where_it_is_used():
    write("net.yaml", f"gpus: 0,1\nlimit: 1:30\n{LINEAR}  out_features: '3'\n  bias: no\n")
    model = build("net.yaml")
    assert (model.out_features, model.bias) == (3, None)


def test_yaml_merge_keys_yield_to_a_mapping_s_own():
    tree = parse("a: &a {x: 1, y: 2}\nb:\n  y: 3\n  <<: *a\n", ".yaml", "net.yaml")
    assert tree["b"] == {"x": 1, "y": 3}


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(list(PARSERS)), st.text("a01_e.,:=-&*!<[]{}\"'#? \t\n", max_size=24))
def test_any_text_parses_or_is_refused_by_name(suffix, text):
    try:
        parse(text, suffix, "net")
    except ModelHealthError as error:
        assert str(error).startswith("net")
