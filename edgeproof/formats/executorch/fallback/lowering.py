"""ExecuTorch's own lowering of an exported model."""

from unittest.mock import patch

import torch
from executorch.backends.xnnpack.partition import config as configs
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import (
    EdgeCompileConfig,
    EdgeProgramManager,
    ExecutorchBackendConfig,
    ExecutorchProgramManager,
    to_edge,
)
from executorch.exir.backend.compile_spec_schema import CompileSpec
from executorch.exir.passes.sym_shape_eval_pass import ConstraintBasedSymShapeEvalPass
from torch._export import utils as export_utils
from torch.export import ExportedProgram

from edgeproof.formats.executorch.library import load_runtime
from edgeproof.formats.fallback.cached_model import CachedModel
from edgeproof.formats.fallback.refusal import Unexportable, described

DELEGATED = (
    configs.LinearConfig,
    configs.BMMConfig,
    configs.ChooseQParamsAffineConfig,
    configs.QuantizeAffineConfig,
    configs.DeQuantizeAffineConfig,
)
"""XNNPACK packs the constants of these. Before 1.6, ExecuTorch frees any other that it is given."""
WHOLE = [
    torch.ops.aten.linear.default,
    torch.ops.torchao.choose_qparams_affine.default,
    torch.ops.torchao.quantize_affine.default,
    torch.ops.torchao.dequantize_affine.default,
]


def in_edge_dialect(program: ExportedProgram, cached: CachedModel) -> EdgeProgramManager:
    """The program in ExecuTorch's operators. Refuses one for which the runtime lacks a kernel."""
    config = EdgeCompileConfig(_check_ir_validity=False, _skip_dim_order=True, preserve_ops=WHOLE)
    export_utils._materialize_cpp_cia_ops()
    # torch would list all of its operators again for each namespace, for seconds.
    with patch.object(export_utils, "_materialize_cpp_cia_ops", lambda: None):
        edge = to_edge(program, compile_config=config)
    kernels = {name.partition(".")[0] for name in load_runtime().operator_registry.operator_names}
    kernels.add("aten::linear")
    for node in edge.exported_program().graph.nodes:
        schema = getattr(node.target, "_schema", None)
        if not schema or not schema.name.startswith("aten::") or schema.name in kernels:
            continue
        if any("Tensor" in str(each.type) for each in schema.returns):  # Assertions are dropped.
            paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
            path = paths[-1] if paths else ""
            layer = described(cached.model, dict(cached.named_modules()).get(path))
            operator = schema.name.removeprefix("aten::").removesuffix("_copy")
            raise Unexportable(f"{layer} needs `{operator}`, which ExecuTorch does not have")
    return edge


def lowered(edge: EdgeProgramManager) -> ExecutorchProgramManager:
    """The program with its products delegated to XNNPACK, and its memory planned."""
    partitioner = XnnpackPartitioner(list(DELEGATED))
    # It skips XNNPACK's passes for convolutions and images, which take most of the time.
    partitioner.delegation_spec.compile_specs.append(CompileSpec("dqlinear_partitioner", b""))
    config = ExecutorchBackendConfig(sym_shape_eval_pass=ConstraintBasedSymShapeEvalPass())
    return edge.to_backend(partitioner).to_executorch(config)
