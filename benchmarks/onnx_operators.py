"""Time each way to multiply by a matrix in Chromium's WASM: python -m benchmarks.onnx_operators"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx
import torch
from onnx import helper
from playwright.sync_api import CDPSession, sync_playwright

from benchmarks.onnx_speed import TOOLS
from edgeproof.formats.onnx.running import javascript
from edgeproof.formats.onnx.running.programs import find_browser
from edgeproof.formats.onnx.running.server import serving
from edgeproof.formats.onnx.writing import matrix, wasm
from edgeproof.formats.onnx.writing.builder import IR_VERSION, OPSETS, Builder
from edgeproof.formats.onnx.writing.data import DataFiles
from edgeproof.quantize.layout import Layout
from edgeproof.quantize.rounding import round_to

ROWS, WIDTH, MATRICES, TOKENS = 1536, 512, 8, (1, 16)
LOW, HIGH = Layout(bits=4, groups=(32,)), Layout(bits=8, groups=(128,))


def packed(b: Builder, layout: Layout, many: bool | None = None) -> str:
    """With `many`, by one of WASM's two ways."""
    piece = matrix.pack(b, round_to(torch.randn(ROWS, WIDTH), layout), torch.float32)
    if many is None:
        return matrix.multiply(b, "x", piece)
    constants = {value: b.value(wasm.byte(value)) for value in (0, 4, 15)}
    return wasm.product(b, "x", piece, b.value(torch.tensor(many)), constants)


def integers(b: Builder) -> str:
    x, scale, zero = (b.name(kind) for kind in ("x", "scale", "zero"))
    b.node("DynamicQuantizeLinear", ["x"], [x, scale, zero])
    y = b.op("MatMulInteger", x, torch.randint(256, (WIDTH, ROWS), dtype=torch.uint8), zero)
    return b.op("Mul", b.cast(y, torch.float32), scale)


WAYS: dict[str, Callable[[Builder], str]] = {
    "MatMulNBits, 4-bit": partial(packed, layout=LOW),
    "MatMulNBits, 8-bit": partial(packed, layout=HIGH),
    "DequantizeLinear, Mul, MatMul": partial(packed, layout=LOW, many=True),
    "MatMulIntegerToFloat, blocks of 32": partial(packed, layout=LOW, many=False),
    "MatMulIntegerToFloat, blocks of 128": partial(packed, layout=HIGH, many=False),
    "MatMulInteger, no blocks": integers,
    "MatMul, fp32": lambda b: b.op("MatMul", "x", torch.randn(WIDTH, ROWS)),
}


def write(way: Callable[[Builder], str], file: Path) -> str:
    b = Builder(DataFiles(file))
    b.input("x", torch.float32, 1, "tokens", WIDTH)
    b.output(b.concat([way(b) for _ in range(MATRICES)], 2), torch.float32, 1, "tokens", "rows")
    graph = helper.make_graph(b.nodes, "products", b.inputs, b.outputs, b.initializers)
    opsets = [helper.make_opsetid(*opset) for opset in OPSETS.items()]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION), file)
    return file.name


def thread_seconds(devtools: CDPSession) -> float:
    metrics = devtools.send("Performance.getMetrics")["metrics"]
    return float(next(each["value"] for each in metrics if each["name"] == "ThreadTime"))


def main() -> None:
    with TemporaryDirectory() as scratch, sync_playwright() as playwright:
        folder = Path(scratch)
        files = [write(way, folder / f"{index}.onnx") for index, way in enumerate(WAYS.values())]
        page = playwright.chromium.launch(executable_path=find_browser()).new_page()
        with serving(folder, javascript.install(TOOLS)) as url:
            page.goto(f"{url}blank.html")
            devtools = page.context.new_cdp_session(page)
            devtools.send("Performance.enable")
            page.expose_function("cpuClock", partial(thread_seconds, devtools))
            script = Path(__file__).with_suffix(".mjs").read_text()
            found = page.evaluate(script, {"files": files, "width": WIDTH, "counts": TOKENS})
    print(f"Least CPU nanoseconds for each weight, with {TOKENS} tokens:")
    for name, seconds in zip(WAYS, found, strict=True):
        print(f"{name:36}", *(f"{s * 1e9 / (ROWS * WIDTH * MATRICES):6.2f}" for s in seconds))


if __name__ == "__main__":
    main()
