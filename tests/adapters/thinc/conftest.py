import pytest

# Imported before any pytester run, which would drop them again.
pytest.importorskip("spacy")
