from contextlib import suppress

# pytester drops the modules first imported during a test, and Thinc cannot load twice.
with suppress(ImportError):
    import spacy  # noqa: F401
