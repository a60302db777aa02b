"""ExecuTorch's own lowering of an exported step, with torchao's quantised tensors."""

from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from executorch.backends.xnnpack.partition import config as configs
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge
from executorch.exir.backend.compile_spec_schema import CompileSpec
from executorch.exir.passes.sym_shape_eval_pass import ConstraintBasedSymShapeEvalPass
from torch import Tensor, nn
from torch._export import utils as export_utils
from torch.export import ExportedProgram
from torchao.quantization import IntxUnpackedToInt8Tensor

from edgeproof.formats.executorch.library import load_runtime
from edgeproof.formats.fallback.refusal import Unexportable, described
from edgeproof.quantize.rounding import Quantized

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


def give_integers(module: nn.Module, matrix: Quantized) -> None:
    """To a linear layer, which then rounds its input too, or to an embedding."""
    if isinstance(module, nn.Embedding):
        module.register_buffer("integers", matrix.values)
        module.register_buffer("scales", matrix.scales.flatten())
        vars(module)["forward"] = partial(_look_up, module)
        return
    zeros, kind = torch.zeros_like(matrix.scales, dtype=torch.int8), f"int{matrix.bits}"
    layout = (getattr(torch, kind), (1, matrix.group), torch.float32, "int8_asym_per_token")
    weight = IntxUnpackedToInt8Tensor(matrix.values, matrix.scales.float(), zeros, *layout)
    module.weight = nn.Parameter(weight, requires_grad=False)


def _look_up(module: nn.Embedding, *args: Any, **kwargs: Any) -> Any:
    """By the module's own forward, which may scale its rows."""

    def rows(tokens: Tensor, *others: Any, **options: Any) -> Any:
        table = (module.integers, module.scales, None, -128, 127)
        return torch.ops.quantized_decomposed.embedding_byte(*table, tokens)

    with patch.object(nn.functional, "embedding", rows):
        return type(module).forward(module, *args, **kwargs)


def in_edge_dialect(program: ExportedProgram, step: nn.Module) -> Any:
    """Refuses a step that needs an operator for which the runtime has no kernel."""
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
            path, _ = [("", ""), *node.meta.get("nn_module_stack", {}).values()][-1]
            layer = described(step.model, dict(step.named_modules()).get(path))
            operator = schema.name.removeprefix("aten::").removesuffix("_copy")
            raise Unexportable(f"{layer} needs `{operator}`, which ExecuTorch does not have")
    return edge


def lowered(edge: Any) -> Any:
    partitioner = XnnpackPartitioner(list(DELEGATED))
    # It skips XNNPACK's passes for convolutions and images, which take most of the time.
    partitioner.delegation_spec.compile_specs.append(CompileSpec("dqlinear_partitioner", b""))
    config = ExecutorchBackendConfig(sym_shape_eval_pass=ConstraintBasedSymShapeEvalPass())
    return edge.to_backend(partitioner).to_executorch(config)
