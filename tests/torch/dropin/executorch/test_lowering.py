"""ExecuTorch's passes, verifier and whole lowering, off against on."""

import pytest
import torch

from tests.torch import zoo
from tests.torch.dropin.traces import describe_program

exir = pytest.importorskip("executorch.exir")

pytestmark = pytest.mark.filterwarnings("ignore")

REPLACED = ["executorch.exir.pass_base:_ExportPassBase._fx"]


@pytest.mark.parametrize("name", ["llama", "resnet"])
def test_lowering_to_xnnpack_gives_the_same_file(off_and_on, name):
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

    model, x = zoo.architecture(name)

    def lower():
        with torch.no_grad():
            program = torch.export.export(model, (x,))
        edge = exir.to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
        return edge.to_executorch().buffer

    stock, fast = off_and_on(lower)
    assert stock == fast


class Model(torch.nn.Module):
    def forward(self, x):
        values, _ = torch.cat([x, x * 2], dim=1).topk(2)
        return values.to(torch.float64) + torch.ones(x.shape[0], 1, device="cpu")


def test_a_pass_sees_and_builds_the_same(off_and_on):
    class Noting(exir.pass_base.ExportPass):
        def call_operator(self, op, args, kwargs, meta):
            seen.append((self.node_debug_str, [type(each) for each in (*args, kwargs)]))
            return super().call_operator(op, args, kwargs, meta)

    def transform():
        seen.clear()
        shapes = [{0: torch.export.Dim("batch")}]
        edge = exir.to_edge(
            torch.export.export(Model(), (torch.ones(3, 2),), dynamic_shapes=shapes)
        )
        program = edge.transform([Noting()]).exported_program()
        return seen[:], describe_program(program), program.graph_module.code

    seen = []
    stock, fast = off_and_on(transform)
    assert stock == fast


def test_a_wrong_dtype_is_found_after_right_ones(switch):
    class Twice(torch.nn.Module):
        def forward(self, x):
            return x.sin().sin().sin()

    program = exir.to_edge(torch.export.export(Twice(), (torch.ones(2),))).exported_program()
    last = program.graph.output_node().args[0][0]
    last.meta["val"] = last.meta["val"].to(torch.int8)
    with pytest.raises(Exception, match="mismatched dtypes"):
        program.validate()
