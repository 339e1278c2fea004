"""A model with its loss, its optimizer and its session, driven by name."""

from __future__ import annotations

import copy
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

import tfconv as tc
from tfconv.engines.residence import in_main_memory
from tfconv.files import PathLike
from tfconv.graph.arrays import as_amount
from tfconv.graph.names import UniqueNames
from tfconv.graph.nesting import Tensors, flatten, map_leaves, named_tensors
from tfconv.graph.tensor import Node, Tensor
from tfconv.nn.layer import Layer
from tfconv.ops.array import as_floating
from tfconv.session import engine_of, session_or_default, snapshots_of
from tfconv.train import checkpoints
from tfconv.train.background import Background
from tfconv.train.feeds import Feeds, bound_inputs, by_tensor, fed_tensors, seeds_for, stand_in
from tfconv.train.naming import Variables, listed_variables
from tfconv.train.optimizers import Optimizer
from tfconv.train.stepping import Results, Stepping, Training
from tfconv.train.wiring import LOSS, Wiring


class LayerGradients(NamedTuple):
    source: np.ndarray
    result: np.ndarray
    parameters: dict[str, np.ndarray]  # by their paths in the layer; empty if it is frozen


class TrainingGraph(Stepping):
    """Trains the variables between named inputs and a loss. Use it from one thread at a time.

    Args:
        inputs, outputs, labels, label_weights: each a tensor, a list, or a dict by name. Build
            the outputs with `training=True`: `predict` finds their inference form by itself.
        loss: its sum is minimised, and results have it as "loss".
        optimizer: can also be attached later, by setting that attribute.
        frozen: layers and variables that are not trained. Their statistics stay as they are too.
        stop_gradients: tensors that no gradient goes past.
        trainable_inputs: the first values of inputs that become variables and are trained.
        constants: the values of inputs that are compiled in and no longer fed.
        session: by default a new one. Graphs in one session share their variables' values.
    """

    def __init__(
        self,
        inputs: Tensors,
        outputs: Tensors = (),
        *,
        loss: Tensor | None = None,
        labels: Tensors = (),
        label_weights: Tensors = (),
        optimizer: Optimizer | None = None,
        frozen: Variables = (),
        stop_gradients: Tensors = (),
        trainable_inputs: Feeds | None = None,
        constants: Feeds | None = None,
        session: tc.Session | None = None,
    ) -> None:
        names, feeds = UniqueNames(), dict[str, Tensor]()
        for what, group in (
            ("inputs", inputs),
            ("labels", labels),
            ("label_weights", label_weights),
        ):
            feeds |= named_tensors(group, f"TrainingGraph: {what}", names)
        results = named_tensors(outputs, "TrainingGraph: outputs", UniqueNames())
        if loss is not None and results.setdefault(LOSS, loss) is not loss:
            raise tc.ArgumentError(
                f"TrainingGraph: an output is called {LOSS!r}, but is not the loss"
            )
        if not isinstance(results.get(LOSS), Tensor | None) or not results:
            raise tc.ArgumentTypeError("TrainingGraph: give outputs, or a tensor as the loss")
        bound = bound_inputs(feeds, constants, trainable_inputs)
        stops = named_tensors(stop_gradients, "TrainingGraph: stop_gradients", UniqueNames())
        fixed = listed_variables(frozen)
        self._session = tc.Session() if session is None else session_or_default(session)
        self._inputs = feeds
        self._start(Wiring.edited(feeds, results, bound, {*stops.values(), *fixed}), optimizer)
        if strangers := [t for t in stops.values() if t not in self._wiring.copies]:
            raise tc.ArgumentError(f"TrainingGraph: {strangers[0]!r} is not a part of the graph")
        if fixed and set(fixed).isdisjoint(self._wiring.variables.values()):
            raise tc.ArgumentError("TrainingGraph: nothing in frozen is a part of the graph")

    def _start(self, wiring: Wiring, optimizer: Optimizer | None) -> None:
        self._wiring, self._background = wiring, Background()
        # What `forward` has left for `gradient`, and that for `update`.
        self._saved: dict[Tensor, np.ndarray] | None = None
        self._gradients: Results | None = None
        self._fed_on_device = False
        self._last_step: tuple[Any, dict[Tensor, ArrayLike]] | None = None
        self.optimizer = optimizer

    @property
    def session(self) -> tc.Session:
        """It first waits for any asynchronous steps, as every method does."""
        self._background.wait()
        return self._session

    @property
    def variables(self) -> dict[str, Tensor]:
        """All of the graph's, trained or not, by name."""
        return dict(self._wiring.variables)

    @property
    def optimizer(self) -> Optimizer | None:
        return self._optimizer

    @optimizer.setter
    def optimizer(self, optimizer: Optimizer | None) -> None:
        if not isinstance(optimizer, Optimizer | None):
            raise tc.ArgumentTypeError(f"TrainingGraph: {optimizer!r} is not an optimizer")
        self._background.wait()
        self._optimizer = optimizer
        self._steps: dict[frozenset[str], Node] = {}
        self._updates: dict[frozenset[str], tuple[Node, dict[Tensor, Tensor]]] = {}
        if optimizer and LOSS in self._wiring.results:
            for variable in self._wiring.backward().parameters:
                optimizer.slots(variable)

    @property
    def learning_rate(self) -> float:
        """Setting it compiles nothing."""
        (rate,) = self._wiring.with_bound_inputs([self._attached().rate()])
        return float(self.session.run(rate))

    @learning_rate.setter
    def learning_rate(self, value: float) -> None:
        if "learning_rate" not in self._attached().state({}):
            raise tc.ArgumentError("learning_rate cannot be set: the optimizer computes its own")
        self.set_optimizer_state({"learning_rate": as_amount(value, "learning_rate")})

    def forward(self, feeds: Feeds | None = None) -> Results:
        """The outputs and the loss as in training. It keeps what `gradient` will need."""
        session, wiring = self.session, self._wiring
        self._saved = self._gradients = None
        # Feeding the variables ties both passes to one version of them. On a GPU it also keeps
        # every result there.
        engine, variables = engine_of(session), list(wiring.variables.values())
        values = map(engine.import_snapshot, snapshots_of(session, variables))
        fed = fed_tensors(self._wiring, feeds)
        fixed = dict(zip(variables, values, strict=True))
        self._fed_on_device = any(map(engine.holds, fed.values()))
        kept = [*fed, *wiring.saved]
        results, arrays = session.run((wiring.results, kept), fed | fixed)
        self._saved = dict(zip(kept, arrays, strict=True)) | fixed
        return dict(self._delivered(results))

    def gradient(
        self, of: Sequence[str | Tensor | Layer] = (), output_gradients: Feeds | None = None
    ) -> dict[Any, Any]:
        """After `forward`: each trained variable's gradient by name, and then each one in `of`.

        `of` lists names of inputs, tensors, and layers, which get `LayerGradients`.
        `output_gradients`, by output, are added to what the loss sends there. The arrays are
        read-only, as `update` will use them.
        """
        session, wiring = self.session, self._wiring
        if self._saved is None:
            raise tc.ArgumentError("gradient: call forward first")
        items = [of] if isinstance(of, str | Tensor | Layer) else list(of)
        seeded, seeds = seeds_for(wiring, output_gradients)
        backward = wiring.backward(seeded, [t for item in items for t in self._ends(item)])
        by_variable, others = session.run(tuple(backward), self._saved | seeds)
        self._gradients = _named(wiring.variables, by_variable)
        by_variable, others = self._delivered((by_variable, others))
        for array in by_variable.values():
            if isinstance(array, np.ndarray):  # an array on a GPU has no such flag
                array.setflags(write=False)
        found: dict[Any, Any] = _named(wiring.variables, by_variable)
        arrays = iter(others)
        for item in items:
            found[item] = next(arrays)
            if isinstance(item, Layer):
                parameters = _named(item.variables, by_variable)
                found[item] = LayerGradients(found[item], next(arrays), parameters)
        return found

    def update(self, gradients: Mapping[str, ArrayLike] | None = None) -> None:
        """After `gradient`: the optimizer's step. `gradients`, by name, replace those found."""
        session, wiring, optimizer = self.session, self._wiring, self._attached()
        if self._gradients is None or self._saved is None:
            raise tc.ArgumentError("update: call forward and gradient first")
        trained = {name: wiring.variables[name] for name in self._gradients}
        values = by_tensor(trained, self._gradients, "gradients")
        values |= by_tensor(trained, gradients, "gradients")
        if (key := frozenset(trained)) not in self._updates:
            fed = {v: tc.placeholder(v.dtype, v.spec.shape, name) for name, v in trained.items()}
            self._updates[key] = wiring.step(optimizer.apply(fed)), fed
        step, fed = self._updates[key]
        feeds: dict[Tensor, Any] = {fed[variable]: value for variable, value in values.items()}
        feeds |= {each.value: self._saved[each.value] for each in wiring.statistics}
        feeds |= {t: self._saved[t] for t in wiring.feeds.values() if t in self._saved}
        # While `forward`'s views of the variables are alive, the update cannot work in place.
        for variable in wiring.variables.values():
            self._saved.pop(variable, None)
        session.run(step, feeds)
        self._saved = self._gradients = None

    def predict(self, feeds: Feeds | None = None) -> Results:
        """The outputs in inference, and the loss too. What needs an absent feed is left out."""
        fed = fed_tensors(self._wiring, feeds)
        return dict(self.session.run(self._wiring.predictable(fed.keys()), fed))

    def link(self, other: TrainingGraph) -> TrainingGraph:
        """One graph of both. Outputs of this one take the place of the other's inputs of that name.

        Their losses are added. It has this one's optimizer, or else the other's.
        """
        if self.session is not other.session:
            raise tc.ArgumentError("link: build the other graph with session=this.session")
        joined = copy.copy(self)
        joined._inputs = other._inputs | self._inputs
        joined._start(self._wiring.linked(other._wiring), self.optimizer or other.optimizer)
        return joined

    def weights(self) -> Results:
        """A copy of each variable's value."""
        return dict(self.session.run(self._wiring.variables))

    def set_weights(self, values: Feeds) -> None:
        self.session.write(by_tensor(self._wiring.variables, values, "set_weights"))

    def optimizer_state(self) -> Results:
        """A copy of it, under names such as "iterations" and "0/weights/momentum"."""
        return dict(self.session.run(self._attached().state(self._wiring.variables)))

    def set_optimizer_state(self, values: Feeds) -> None:
        state = self._attached().state(self._wiring.variables)
        self.session.write(by_tensor(state, values, "set_optimizer_state"))

    def save(self, path: PathLike) -> None:
        """Writes a checkpoint."""
        checkpoints.save_checkpoint(path, self.session, self.variables, self.optimizer)

    def restore(self, path: PathLike, *, optimizer: bool = True) -> None:
        """Without `optimizer`, it takes the variables alone."""
        attached = self.optimizer if optimizer else None
        checkpoints.load_checkpoint(path, self.session, self.variables, attached)
        self._saved = self._gradients = None

    @property
    def memory_bytes(self) -> int:
        """Of variables, optimizer state, the last step's intermediates, and what `update` needs."""
        session, variables = self.session, self._wiring.variables
        state = self._optimizer.state(variables) if self._optimizer else {}
        total = sum(tensor.spec.nbytes for tensor in (*variables.values(), *state.values()))
        saved = {k: v for k, v in (self._saved or {}).items() if k not in variables.values()}
        total += sum(array.nbytes for array in flatten([saved, self._gradients or {}]))
        if self._last_step:
            use = session.memory(*self._last_step)
            total += use.activations + use.prepared_weights
        return total

    def _attached(self) -> Optimizer:
        if self._optimizer is None:
            raise tc.ArgumentError(
                "the graph has no optimizer; attach one by setting graph.optimizer"
            )
        return self._optimizer

    def _training(self) -> Training:
        return Training(self._wiring, self._attached(), self._session, self._background)

    def _delivered(self, results: Any) -> Any:
        """Where the feeds of `forward` were."""
        fetch = functools.partial(in_main_memory, engine_of(self._session))
        return results if self._fed_on_device else map_leaves(fetch, results)

    def _step(
        self, results: Mapping[str, Tensor], fed: Mapping[Tensor, Any], seeded: frozenset[str]
    ) -> Results:
        session, wiring = self.session, self._wiring
        if seeded not in self._steps:
            update = self._attached().apply(wiring.backward(seeded).parameters)
            self._steps[seeded] = wiring.step(update)
        self._saved = self._gradients = None
        fetches = (results, self._steps[seeded])
        arrays, _ = session.run(fetches, fed)
        self._last_step = fetches, {t: stand_in(t, value) for t, value in fed.items()}
        return dict(arrays)

    def _ends(self, item: str | Tensor | Layer) -> list[Tensor]:
        """The tensors whose gradients are asked for: a layer's source and result, or just one."""
        copies = self._wiring.copies
        ends = [self._inputs.get(item) if isinstance(item, str) else item]
        if isinstance(item, Layer):
            calls = [(x, y) for y, x in item.built.sources.items() if y in copies and x in copies]
            if len(calls) != 1:
                raise tc.ArgumentError(
                    f"gradient: {item!r} is used {len(calls)} times in this graph, not once; ask "
                    "for the tensors on its two sides"
                )
            ends = list(calls[0])
        if not all(isinstance(end, Tensor) and end in copies for end in ends):
            raise tc.ArgumentError(
                f"gradient: {item!r} is no input, tensor or layer of this graph, or else linked "
                "graphs compute it in different ways"
            )
        return [as_floating(copies[end], f"gradient: {item!r}") for end in ends]  # type: ignore[index]


def _named(variables: Mapping[str, Tensor], arrays: Mapping[Tensor, np.ndarray]) -> Results:
    return {name: arrays[variable] for name, variable in variables.items() if variable in arrays}
