"""One component of a spaCy pipeline, trained by its own `update` and with its own loss."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from spacy.language import Language
from spacy.pipeline.tok2vec import Tok2Vec, Tok2VecListener
from spacy.training import Example
from thinc.api import Model

from pytest_modelhealth.adapters.locations import starts_user_code
from pytest_modelhealth.adapters.thinc.inputs import DOCS, annotated, as_docs, drawn, give_vectors
from pytest_modelhealth.adapters.thinc.layout import is_initialised
from pytest_modelhealth.errors import ModelHealthError, did_you_mean
from pytest_modelhealth.spec import synthetic
from pytest_modelhealth.spec.options import Options

starts_user_code(__file__)


def chosen_pipe(nlp: Language, name: str | None) -> Any:
    """The component, with each listener replaced by the tok2vec model that it listens to."""
    pipes = {n: p for n, p in nlp.components if isinstance(getattr(p, "model", None), Model)}
    heads = [n for n, pipe in pipes.items() if not isinstance(pipe, Tok2Vec)] or list(pipes)
    listed = f"With component=, pick one of: {', '.join(pipes)}." if pipes else ""
    if name is None and len(heads) != 1:
        raise ModelHealthError(f"The pipeline has {len(heads)} trainable components. {listed}")
    if name is not None and name not in pipes:
        raise ModelHealthError(
            f"The pipeline has no trainable component {name!r}.{did_you_mean(name, pipes)} {listed}"
        )
    pipe = pipes[name or heads[0]]
    for layer in list(pipe.model.walk()):
        if isinstance(layer, Tok2VecListener):
            pipe.model.replace_node(layer, _upstream(layer, pipes, pipe.name))
    return pipe


def _upstream(listener: Any, pipes: dict[str, Any], name: str) -> Any:
    wanted = listener.upstream_name
    found = [p for n, p in pipes.items() if isinstance(p, Tok2Vec) and wanted in ("*", n)]
    if not found:
        raise ModelHealthError(
            f"{name} listens to {wanted!r}, and the pipeline has no such tok2vec component. "
            "Add one to nlp.pipeline, or correct the listener's upstream."
        )
    model = found[-1].model
    if model.maybe_get_dim("nO") not in (None, listener.get_dim("nO")):
        raise ModelHealthError(
            f"The listener of {name} has width {listener.get_dim('nO')}, but {found[-1].name} "
            f"gives {model.get_dim('nO')}. Set both from one key of the config."
        )
    return model


class Component:
    def __init__(
        self, nlp: Language, pipe: Any, options: Options, inferred: dict[str, str]
    ) -> None:
        __tracebackhide__ = True
        for name in ("targets", "loss"):
            if getattr(options, name) is not None:
                raise ModelHealthError(
                    f"A spaCy component has its own loss, so {name}= has no use. "
                    "For your own annotations, pass a list of Examples as inputs=."
                )
        self._nlp, self._pipe = nlp, pipe
        self.model, self.title = pipe.model, pipe.name
        self.is_fresh = not is_initialised(self.model)
        self.loss_facts: dict[str, Any] = {"function": f"the loss of {pipe.name}"}
        training = nlp.config.interpolate()["training"]
        self._dropout = training["dropout"] if options.dropout is None else options.dropout
        self.frozen: Collection[Any] = {
            layer
            for name, other in nlp.components
            if name in training["frozen_components"] and isinstance(other, Tok2Vec)
            for layer in other.model.walk()
        }
        self._examples = self._make_examples(options, inferred)
        self.inputs = [example.predicted for example in self._examples]
        give_vectors(self.model, self.inputs, options.seed, inferred)
        if self.is_fresh:
            self._initialise()

    def learn(self) -> float:
        __tracebackhide__ = True
        losses: dict[str, float] = {}
        self._pipe.update(self._examples, drop=self._dropout, losses=losses)
        return float(sum(losses.values()))

    def forward(self, inputs: Any) -> None:
        self._pipe.predict(inputs)

    def prediction(self) -> Any:
        """The documents, annotated by the component."""
        return list(self._pipe.pipe([doc.copy() for doc in self.inputs]))

    def optimizer(self) -> Any:
        return self._nlp.create_optimizer()

    def _make_examples(self, options: Options, inferred: dict[str, str]) -> list[Any]:
        given = options.inputs
        if isinstance(given, list | tuple) and given and all(isinstance(e, Example) for e in given):
            return [example.copy() for example in given]
        if given is None:
            given = synthetic.docs(DOCS)
            inferred["inputs"] = repr(given)
        inferred["targets"] = "synthetic annotations"
        docs = as_docs(self._nlp, drawn(given, options.seed, "inputs"))
        labels = [label for label in getattr(self._pipe, "labels", ()) if isinstance(label, str)]
        return annotated(docs, labels, self._pipe.cfg.get("spans_key", "sc"))

    def _initialise(self) -> None:
        """Labels come from the examples, and not from the files that [initialize] names."""
        __tracebackhide__ = True
        # Components drop labels that are rare, as all are in one batch.
        least = max(
            self._pipe.cfg.get("min_action_freq", 1), getattr(self._pipe, "min_tree_freq", 1)
        )
        self._pipe.initialize(lambda: self._examples * max(least, 1), nlp=self._nlp)
