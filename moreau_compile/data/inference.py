"""Infers the `inputs` of a spec that omits them, from its data and the names that it uses."""

import difflib
from collections.abc import Iterator, Sequence

from moreau_compile.data.source import Source, SourceData
from moreau_compile.data.validation import match_names
from moreau_compile.errors import SpecError, inside
from moreau_compile.graph.node import Declaration, Input, Node, Term
from moreau_compile.graph.ordering import fresh_name, with_names
from moreau_compile.graph.scan import Scan
from moreau_compile.ops.embedding import Embedding
from moreau_compile.ops.losses import Loss

FEATURE_NAMES = ("x", "features", "image", "images", "input", "inputs", "pixels", "tokens")
"""A target with one of these names is the features themselves, as in an autoencoder."""
LABEL_NAMES = ("y", "label", "labels", "target", "targets")
SHAPE_PRESERVING_OPS = ("dense", "dropout", "batch_norm", "layer_norm", "add")


def infer_inputs(source: Source, nodes: Sequence[Node], terms: Sequence[Term]) -> dict[str, Input]:
    """Return the inputs that `nodes` and `terms` read from `source`, with the features first."""
    with inside("data"):
        loaded = source.load_sample()
    nodes = with_names(nodes, ())
    array_names = (_match_by_name if loaded.by_name else _match_by_role)(loaded, nodes, terms)
    arrays = {name: loaded.raw_splits["train"].arrays[stored] for name, stored in array_names.items()}
    # A flat array that is scanned, or compared with a whole trajectory, can only be one example's series.
    series = {name for node in nodes for name in node.op.reads()}
    if not _reads_first_input(nodes[0]) and getattr(nodes[0].op, "output", "") == "all":
        series |= {term.target or "" for term in terms}
    is_single_example = any(arrays[name].ndim == 1 for name in series & arrays.keys())
    masks = {declaration.mask for declaration in (*_iterate_nodes(nodes), *terms)}

    inputs: dict[str, Input] = {}
    for name, array in arrays.items():
        shape = array.shape if is_single_example else array.shape[1:]
        if 0 in shape:
            raise SpecError(f"'{array_names[name]}' has the empty shape {array.shape}", "give it some values", "data")
        readers = [node for node in _iterate_nodes(nodes) if name in node.sources]
        if not inputs and _reads_first_input(nodes[0]):
            readers.insert(0, nodes[0])
        term = next((term for term in terms if term.target == name), None)
        if name in masks:
            inputs[name] = Input(shape=shape, dtype="bool")
        elif any(isinstance(node.op, Embedding) for node in readers):
            inputs[name] = Input(shape=shape, dtype="int")
        elif term and not readers:
            inputs[name] = _infer_target(term, shape, nodes)
        else:
            inputs[name] = Input(shape=_infer_feature_shape(shape, () if inputs else loaded.image_shape, nodes))
    return inputs


def _iterate_nodes(nodes: Sequence[Node]) -> Iterator[Node]:
    for node in nodes:
        yield node
        yield from _iterate_nodes(node.op.body) if isinstance(node.op, Scan) else ()


def _reads_first_input(node: Node) -> bool:
    if node.inputs is not None or (isinstance(node.op, Scan) and node.op.carry_shape is not None):
        return False
    return (free := node.op.free_names()) is None or "x" in free


def _list_unknown_names(declarations: Sequence[Declaration], nodes: Sequence[Node]) -> list[str]:
    """Return the names that `declarations` read and that are neither nodes nor misspellings of nodes."""
    known, names = [str(node.name) for node in nodes], []
    for declaration in declarations:
        inner = declaration.op.outer_names() if isinstance(declaration.op, Scan) else []
        for name in (*declaration.sources, *inner):
            must_be_input = declaration is nodes[0] or name == getattr(declaration, "target", None)
            if (
                name not in known
                and "." not in name
                and (must_be_input or not difflib.get_close_matches(name, known, cutoff=0.75))
            ):
                names.append(name)
    return list(dict.fromkeys(names))


def _list_free_names(declarations: Sequence[Declaration]) -> list[str]:
    return [name for declaration in declarations for name in declaration.op.free_names() or () if name != "x"]


def _match_by_role(loaded: SourceData, nodes: Sequence[Node], terms: Sequence[Term]) -> dict[str, str]:
    features, *target = loaded.raw_splits["train"].arrays
    in_nodes, in_terms = _list_unknown_names(nodes, nodes), _list_unknown_names(terms, nodes)
    columns = loaded.preprocessing.target_columns
    self_targets = [name for name in in_terms if not target or (name.lower() in FEATURE_NAMES and name not in columns)]
    default = fresh_name(features, {*in_terms, *(str(node.name) for node in nodes)})
    first = next(iter(in_nodes + self_targets), default)
    in_terms += [name for name in _list_free_names(terms) if name in (*target, *columns) and name != "target"]
    return {first: features} | dict(zip((name for name in in_terms if name != first), target, strict=False))


def _match_by_name(loaded: SourceData, nodes: Sequence[Node], terms: Sequence[Term]) -> dict[str, str]:
    raw, declarations = loaded.raw_splits["train"], [*_iterate_nodes(nodes), *terms]
    taken = {node.name for node in nodes}
    in_nodes = _list_unknown_names(nodes, nodes)
    used = [*in_nodes, *_list_unknown_names(terms, nodes), *(d.mask for d in declarations if d.mask)]
    named = [*_list_free_names(declarations), *(name for declaration in declarations for name in declaration.sources)]
    used += [name for name in named if name in raw.arrays and name not in taken]
    with inside("data"):
        try:
            matched = match_names(raw, list(dict.fromkeys(used)))
        except SpecError as error:
            raise SpecError(error.faults[0].cause, error.faults[0].remedy) from None
    if not _reads_first_input(nodes[0]):
        return matched
    unused = [stored for stored in raw.arrays if stored not in matched.values()]
    candidates = [stored for stored in raw.arrays if stored.lower() in FEATURE_NAMES]
    if {term.target for term in terms} & {*candidates}:
        # With `t` and `x`, a target of `x` may be an autoencoder's or a function of `t`.
        candidates += [stored for stored in unused if stored.lower() not in (*LABEL_NAMES, *FEATURE_NAMES)]
    choices = candidates or unused or in_nodes or list(matched.values())
    if len(choices) != 1:
        cause = f"it is unclear which array of {raw.origin} the first node reads"
        raise SpecError(cause, f"name one in its `from`: {', '.join(raw.arrays)}", "nodes", 0)
    first = next((name for name, stored in matched.items() if stored == choices[0]), choices[0])
    return {first: matched.get(first, first)} | matched


def _infer_feature_shape(shape: tuple[int, ...], image: tuple[int, ...], nodes: Sequence[Node]) -> tuple[int, ...]:
    """Images get a channel axis for a convolution, and are flat for a graph that could not flatten them."""
    shaping = [
        node.op.label
        for node in nodes
        if node.op.label not in SHAPE_PRESERVING_OPS and not node.op.structure.elementwise
    ]
    if image and shaping[:1] in (["conv"], ["max_pool"], ["avg_pool"]):
        return image
    if image and not shaping:
        return (image[0] * image[1] * image[2],)
    return shape or (1,) * any(node.op.label == "dense" for node in nodes[:1])


def _infer_target(term: Term, shape: tuple[int, ...], nodes: Sequence[Node]) -> Input:
    """A label is an integer for a loss that picks a class, and a one-hot vector for any other with several outputs."""
    names = [node.name for node in nodes]
    stop = names.index(term.inputs[0]) + 1 if term.inputs and term.inputs[0] in names else len(nodes)
    last = next((node.op for node in reversed(nodes[:stop]) if not node.op.structure.elementwise), None)
    outputs = getattr(last, "features", 1)
    is_single_label = shape in ((), (1,))
    if term.op.label == "cross_entropy" or (term.op.label == "hinge" and outputs > 1 and shape[-1:] != (outputs,)):
        return Input(shape=shape, dtype="int")
    return Input(shape=(outputs,) if isinstance(term.op, Loss) and is_single_label and outputs > 1 else shape)
