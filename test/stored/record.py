"""Writes a format version's files. Run it once, with that release first on the path, under the oldest torch.

PYTHONPATH=RELEASE:test python -m stored.record VERSION
"""

import json
import sys
from pathlib import Path

import torch

from stored import samples, signatures


def _write_signatures(path):
    """An entry to a line."""
    sections = [
        f'"{section}": {{\n' + ",\n".join(f'"{key}": {json.dumps(value)}' for key, value in entries.items())
        for section, entries in signatures.describe().items()
    ]
    path.write_text("{\n" + "\n},\n".join(sections) + "\n}\n}\n")


def _export(model, feats, xyz):
    rows = {0: torch.export.Dim("rows", min=8)}
    program = torch.export.export(model, (feats[:30], xyz[:30]), dynamic_shapes=(rows, rows))
    program.example_inputs = None
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # which holds the recording machine's paths
    return program


def record(version):
    def path(name, suffix):
        found = Path(__file__).with_name(f"{name}.v{version}.{suffix}")
        assert not found.exists(), f"{found.name} is never written again"
        return found

    torch.manual_seed(0)
    coords = torch.ones(2, 6, 6, 6).nonzero()[torch.randperm(432)[:80]].int()
    inputs = {"feats": torch.randn(80, 2), "coords": coords, "xyz": torch.rand(80, 3)}
    models, program = samples.whole_models(), samples.Program().eval()
    for name, model in models.items():
        samples.run(name, model, **inputs)  # so that the norms have statistics
        model.eval()
    with torch.no_grad():
        outputs = {name: samples.run(name, model, **inputs) for name, model in models.items()}
        outputs["program"] = program(inputs["feats"], inputs["xyz"])
        cached = {}
        for name, (down, up) in samples.upsamplers().items():
            coarse = down(samples.tensor_for(name, inputs["feats"], coords))
            cached[name] = coarse, up, samples.feats_of(up(coarse))
    exported = _export(program, inputs["feats"], inputs["xyz"])
    _write_signatures(path("signatures", "json"))
    torch.save(models, path("models", "pt"))
    torch.save({"inputs": inputs, "outputs": outputs}, path("results", "pt"))
    torch.save(cached, path("compat_tensors", "pt"))
    torch.export.save(exported, path("program", "pt2"))


if __name__ == "__main__":
    record(int(sys.argv[1]))
