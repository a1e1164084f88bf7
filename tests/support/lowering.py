"""Takes a small module to an exported program, to its list of calls, or to a loaded model."""

import json

import torch
from torch import nn

import precast
from precast._packs.cpu import supported_instruction_sets
from precast._survey import lower_file
from precast_build.commands import exported
from precast_build.commands.compiling.command import Job, compile_model
from precast_build.core import compiler
from precast_build.spec.model_graph import GRAPH_FILE, read_graph

BEST = supported_instruction_sets()[0]


def build_in_this_process(monkeypatch):
    """Children would import torch and TVM again."""

    def ask(command, path, sizes, options):
        folder, *settings = options
        pairs = [setting.removeprefix("--").split("=") for setting in settings]
        lists = [[v for k, v in pairs if k == key] for key in ("architecture", "cut", "device")]
        found = lower_file(path, {}, lists[0], type(path)(folder), *lists[1:])
        return json.loads(json.dumps(found))

    def one_by_one(work, jobs, verb):
        return ((job, work(*job)) for job in jobs)

    monkeypatch.setattr(exported, "_ask", ask)
    monkeypatch.setattr(compiler, "on_every_core", one_by_one)


class Function(nn.Module):
    def __init__(self, function, **modules):
        super().__init__()
        self.function = function
        for name, module in modules.items():
            setattr(self, name, module)

    def forward(self, x):
        return self.function(self, x)


def saved(folder, model, x, dynamic=None):
    path = folder / "model.pt2"
    torch.export.save(torch.export.export(model, (x,), dynamic_shapes=(dynamic,)), path)
    return path


def compiled(path, architecture=BEST, **options):
    output = path.with_suffix(".precast")
    compile_model(Job(path, output, path.parent / "tuning", [architecture], **options))
    return precast.load_model(output, device="cpu")


def lowered(path, *architectures, **options):
    (folder := path.with_suffix("")).mkdir()
    exported.lower_program(path, [], architectures, folder, **options)
    return folder, read_graph((folder / GRAPH_FILE).read_text())
