"""Size and KL beside llama-quantize: `python -m benchmarks.gguf MODEL --work FOLDER`.

llama-imatrix and llama-quantize must be on PATH. The files stay in the folder, for `gguf_speed`.
"""

import argparse
import shutil
from pathlib import Path

from safetensors.torch import load_file

from benchmarks.building import build, plan_of
from benchmarks.peers import timed_once
from benchmarks.quality import KINDS, figures, print_head, print_row
from edgeproof.checkpoint.tokenizer import Tokenizer
from edgeproof.quantize.calibration import LENGTH

MIXTURES = ["Q4_K_M", "IQ4_XS", "Q3_K_M", "Q8_0"]
AT_IQ4_XS = "gguf-q4-xs"


def ours(model: str, recipe: str, work: Path) -> Path:
    """Its calibration text is left beside it."""
    keys = {"base": "gguf-q4", "mixture": "IQ4_XS"} if recipe == AT_IQ4_XS else recipe
    entries = build(plan_of(model, keys), checks=False)
    (file,) = entries["lower"].folder.glob("*.gguf")
    if "calibrate" in entries:
        rows = load_file(entries["calibrate"].folder / "rows.safetensors")["rows"]
        text = Tokenizer(file.parent).decode(rows.flatten().tolist(), special=True)
        (work / "calibration.txt").write_text(text, encoding="utf-8")
    return Path(shutil.copyfile(file, work / f"{recipe}.gguf"))


def theirs(full: Path, mixture: str, work: Path) -> Path:
    matrix, file = work / "importance", work / f"{mixture}.gguf"
    options = ("--parse-special", "--no-ppl", "-c", str(LENGTH), "-f", work / "calibration.txt")
    timed_once(work / "importance.json", "llama-imatrix", "-m", full, "-o", matrix, *options)
    timed_once(
        file.with_suffix(".json"), "llama-quantize", "--imatrix", matrix, full, file, mixture
    )
    return file


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--work", type=Path, required=True, help="a folder for this model alone")
    parser.add_argument("--text", type=Path, default=KINDS["prose"], help="the prose to score on")
    parser.add_argument(
        "--recipes", nargs="*", default=["gguf-q4", AT_IQ4_XS, "gguf-q3", "gguf-q8"]
    )
    parser.add_argument("--mixtures", nargs="*", default=MIXTURES)
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    needed = dict.fromkeys(["gguf-q4", "gguf-f16", *args.recipes])
    files = {name: ours(args.model, name, args.work) for name in needed}
    files |= {name: theirs(files["gguf-f16"], name, args.work) for name in args.mixtures}
    print_head("", "MB", "KL", "top-1")
    for name in (*args.recipes, *args.mixtures):
        file = files[name]
        found = figures(file, args.model, {"prose": args.text})["prose"]
        kl = f"{found['kl']:.3g} ± {found['kl_error']:.1g}"
        print_row(name, f"{file.stat().st_size / 1e6:.1f}", kl, f"{found['top1']:.1%}")


if __name__ == "__main__":
    main()
