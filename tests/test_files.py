import re

from hypothesis import given
from hypothesis import strategies as st

from pytest_modelhealth.files import file_name_of


def test_the_spelling_is_stable():
    assert (
        file_name_of("tests/test_gpt.py::test_a[déjà/vu]")
        == "tests-test_gpt-test_a-deja-vu-a5f44c3657"
    )


def test_near_ids_differ_even_where_case_does_not_count():
    ids = ["t[a]", "t[A]", "t[a/b]", "t[a-b]", "t[模]", "t[型]", "a" + "x" * 999, "b" + "x" * 999]
    assert len({file_name_of(one).lower() for one in ids}) == len(ids)


@given(st.text() | st.sampled_from(["CON", "nul.txt", "../..", "\ud800", "x" * 5000]))
def test_every_name_is_portable(test_id):
    assert re.fullmatch(r"\w[\w-]{0,79}-[0-9a-f]{10}", file_name_of(test_id), re.ASCII)
