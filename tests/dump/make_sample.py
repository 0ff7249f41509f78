"""Record the sample dump of the current format version: `python -m tests.dump.make_sample`.

A released sample is never written again, since it stands for the dumps that users already have.
"""

from pathlib import Path

import torch

from pytest_modelhealth import record, set_dump
from pytest_modelhealth.dump.disk.layout import VERSION
from tests.support.convnet import ConvNet, train

if __name__ == "__main__":
    folder = Path(__file__).parents[1] / "samples" / f"dump-v{VERSION}"
    if folder.exists():
        raise SystemExit(f"{folder} exists already.")
    torch.manual_seed(0)
    model = ConvNet()
    set_dump(model.head)
    with record(model, to=folder):
        train(model)
