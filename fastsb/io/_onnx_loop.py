"""Turns the ONNX graph of one sample into that of all the stored samples."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

if TYPE_CHECKING:
    from onnx import ModelProto, NodeProto, ValueInfoProto

SAMPLE_SUFFIX = ".sample"  # This suffix ends the names of one sample's outputs.


def _split(
    nodes: Iterable["NodeProto"], draws: Iterable[str]
) -> tuple[list["NodeProto"], list["NodeProto"]]:
    """Return the nodes that all samples share, and those that may depend on the draws."""
    varying, shared, repeated = set(draws), list["NodeProto"](), list["NodeProto"]()
    for node in nodes:
        # A subgraph reads values that its node does not list.
        if varying.intersection(node.input) or any(a.HasField("g") for a in node.attribute):
            varying.update(filter(None, node.output))
            repeated.append(node)
        else:
            shared.append(node)
    return shared, repeated


def loop_over_draws(
    one_sample: "ModelProto", draws: Mapping[str, Tensor], num_samples: int
) -> "ModelProto":
    """Return a copy whose outputs have the samples first.

    Args:
        one_sample: Its nodes read the names in `draws`, which nothing in it defines. The names
            of its outputs end in `SAMPLE_SUFFIX`, which those of the copy do not.
        draws: The values of each name, with the samples first.
    """
    from onnx import ModelProto, TensorProto, TensorShapeProto, helper, numpy_helper

    proto = ModelProto()
    proto.CopyFrom(one_sample)
    source, graph = one_sample.graph, proto.graph
    shared, repeated = _split(source.node, draws)
    outputs = [value.name for value in source.output]
    constants = {f"{name}.all": values.numpy() for name, values in draws.items()}
    constants |= {"loop.count": np.array(num_samples, np.int64), "loop.start": np.array(True)}
    graph.initializer.extend(numpy_helper.from_array(v, name) for name, v in constants.items())

    def scalar(name: str, dtype: int = TensorProto.BOOL) -> "ValueInfoProto":
        return helper.make_tensor_value_info(name, dtype, [])

    nodes = [helper.make_node("Gather", [f"{name}.all", "loop.sample"], [name]) for name in draws]
    nodes += [*repeated, helper.make_node("Identity", ["loop.goes_on"], ["loop.will_go_on"])]
    nodes += [helper.make_node("Identity", [name], [f"{name}.stacked"]) for name in outputs]
    results = [helper.make_value_info(f"{out.name}.stacked", out.type) for out in source.output]
    inner = {name for node in repeated for name in node.output}
    body = helper.make_graph(
        nodes,
        "one_sample",
        [scalar("loop.sample", TensorProto.INT64), scalar("loop.goes_on")],
        [scalar("loop.will_go_on"), *results],
        value_info=[value for value in source.value_info if value.name in inner],
    )
    del graph.node[:], graph.value_info[:]
    graph.node.extend(
        [*shared, helper.make_node("Loop", ["loop.count", "loop.start"], [], body=body)]
    )
    graph.value_info.extend(value for value in source.value_info if value.name not in inner)
    for value in graph.output:
        value.name = value.name.removesuffix(SAMPLE_SUFFIX)
        graph.node[-1].output.append(value.name)
        value.type.tensor_type.shape.dim.insert(
            0, TensorShapeProto.Dimension(dim_value=num_samples)
        )
    return proto
