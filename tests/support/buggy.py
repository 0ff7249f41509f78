"""A user's models for the debugger to stop in. Marks such as `# first` name their lines."""

SOURCE = '''
import torch
from torch import nn

class Block(nn.Module):
    def __init__(self, number, breaks):
        super().__init__()
        self.number, self.breaks = number, breaks
        self.parts = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))

    def forward(self, x):
        """Adds each part to its input."""
        skip = x  # first
        for index, part in enumerate(self.parts):
            x = part(x)  # call
        gap = x * 0 - (1 if self.breaks and self.parts[0].bias[0] != self.start else -1)
        return skip + x * gap.sqrt()  # guilty

class Net(nn.Module):
    """With `breaks`, block 1 takes the root of -1 once its weights have moved: in step 1."""

    def __init__(self, breaks=True):
        super().__init__()
        self.blocks = nn.Sequential(*(Block(n, breaks and n == 1) for n in range(3)))
        for block in self.blocks:
            block.start = block.parts[0].bias[0].item()

    def forward(self, x):
        return self.blocks(x)  # outer
'''


def line_of(mark):
    return next(n for n, line in enumerate(SOURCE.splitlines(), 1) if line.endswith(f"# {mark}"))


def write(folder, options="model=Net", more=""):
    (folder / "buggy_net.py").write_text(SOURCE)
    (folder / "net.yaml").write_text("model: {_target_: buggy_net.Net, breaks: true}")
    (folder / "test_net.py").write_text(
        "import torch\nfrom torch import nn\nfrom buggy_net import Net\n"
        f"from pytest_modelhealth import model_health, synthetic\n{more}\n"
        f"@model_health({options})\ndef test_net(health): ...\n"
    )
