"""What the original made of the probes, and a runtime's outputs held against that."""

from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from edgeproof.checkpoint.reader import Reader
from edgeproof.encoders.closeness import figures
from edgeproof.encoders.outputs import BATCH, FileRunner, Model, Runner
from edgeproof.encoders.probes import ALONE, BATCHED, SCRIPTS, Probe, Probes, padding_text
from edgeproof.encoders.token_ids import differences, foreign_scripts
from edgeproof.records.encoding import EMBEDDER, Encoding, Text, parts_of
from edgeproof.records.evidence import Evidence, Gate, Measurement, confirm

PROBES = "probes.json"
OUTPUTS = "outputs.safetensors"
LENGTH_ERROR = 0.1
"""Of a vector. Rounding stays under a third of that."""


def write_reference(original: Model, probes: Probes, folder: Path) -> None:
    outputs: dict[str, Tensor] = {}
    for group, members in probes.groups.items():
        for name in {probe.prompt_name for probe in members}:
            places = [at for at, probe in enumerate(members) if probe.prompt_name == name]
            found = original.outputs([members[at].text for at in places], name)
            outputs |= {f"{at}{group}": x.clone() for at, x in zip(places, found, strict=True)}
    probes.write(folder / PROBES)
    save_file(outputs, folder / OUTPUTS)


class Reference:
    def __init__(self, folder: Path, source: Encoding, shipped: Encoding) -> None:
        """The runtime is given its texts with the prompts that the artifact has `shipped`."""
        self.source = source
        self.shipped = shipped
        self.groups = Probes.read(folder / PROBES).groups
        outputs = load_file(folder / OUTPUTS)
        self._expected = {
            group: [outputs[f"{at}{group}"] for at in range(len(probes))]
            for group, probes in self.groups.items()
        }

    def leave_out_misread(self, runner: FileRunner, source: Reader) -> None:
        """Drop a script that is foreign to the model, and that the runtime reads otherwise.

        The check of the runtime's tokenizer warns of it.
        """
        foreign = foreign_scripts(source)
        misread = {foreign[name] for name in differences(foreign, runner.ids, source)}
        pairs = zip(self.groups[SCRIPTS], self._expected[SCRIPTS], strict=True)
        kept = [pair for pair in pairs if parts_of(pair[0].text)[0] not in misread]
        self.groups[SCRIPTS] = [probe for probe, _ in kept]
        self._expected[SCRIPTS] = [output for _, output in kept]

    def probes(self, group: str) -> list[Probe]:
        return self.groups[ALONE if group == BATCHED else group]

    def expected(self, group: str) -> list[Tensor]:
        return self._expected[ALONE if group == BATCHED else group]

    def present(self, *groups: str) -> list[str]:
        """Those of them that this kind of model, and this job, have."""
        return [group for group in groups if group == BATCHED or group in self.groups]

    def batches(self, group: str) -> list[list[Text]]:
        """What to give a runtime. A padded batch ends in a longer text, which is not judged."""
        texts = [self.shipped.prompted(each.text, each.prompt_name) for each in self.probes(group)]
        if group != BATCHED:
            return [[text] for text in texts]
        starts = range(0, len(texts), BATCH)
        return [[*texts[at : at + BATCH], padding_text(self.source)] for at in starts]

    def measure(self, runner: Runner, gate: Gate, group: str, runtime: str = "") -> Evidence:
        outputs = [runner.run(batch) for batch in self.batches(group)]
        return self.judge(outputs, gate, group, runtime)

    def judge(
        self, outputs: Sequence[Sequence[Tensor]], gate: Gate, group: str, runtime: str = ""
    ) -> Evidence:
        """`outputs` are those of `batches`. `runtime` starts the name of each check."""
        actual = [x for batch in outputs for x in (batch[:-1] if group == BATCHED else batch)]
        expected = self.expected(group)
        fault = self._fault(group, expected, actual)
        if fault:
            failure = confirm(gate, f"{runtime}its outputs{group}", False, fault)
            return Evidence(measurements=(failure,))
        found = figures(self.source, self.probes(group), expected, actual)
        measurements = [
            Measurement(gate=gate, name=f"{runtime}{x.name}{group}", value=x.value, limit=x.limit)
            for x in found
        ]
        metrics = {x.metric: x.value for x in found} if group == ALONE and not runtime else {}
        if "cosine" in metrics:
            metrics["cosine_error"] = 1 - metrics["cosine"]
        return Evidence(measurements=tuple(measurements), metrics=dict(metrics))

    def _fault(self, group: str, expected: list[Tensor], actual: list[Tensor]) -> str:
        """What no figure could describe, or "" if nothing."""
        for probe, right, found in zip(self.probes(group), expected, actual, strict=True):
            text = f"{probe.text!r:.60}"
            if found.shape != right.shape:
                return f"for {text} it gives the shape {list(found.shape)}, not {list(right.shape)}"
            if not found.isfinite().all():
                return f"for {text} it gives numbers that are not finite, as where fp16 overflows"
        if self.source.kind == EMBEDDER:
            lengths = [torch.stack(each).norm(dim=1) for each in (actual, expected)]
            ratio = float((lengths[0] / lengths[1]).median())
            if not abs(ratio - 1) <= LENGTH_ERROR:
                return f"its vectors are {ratio:.3g} times as long as the original's"
        return ""
