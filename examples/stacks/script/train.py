"""An ordinary training script: validation first, accumulation, clipping, and a warm-up from 0."""

import argparse

import torch
from torch import nn
from torch.nn import functional as F


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Dropout(0.1))
        self.head = nn.Linear(32, 4)

    def forward(self, x):
        return self.head(self.body(x))


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--softmax-twice", action="store_true", help="plant a bug")
    arguments = parser.parse_args()

    inputs, labels = torch.randn(256, 16), torch.randint(4, (256,))
    model = Classifier()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    warm_up = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, step / 100))
    for epoch in range(10_000):
        model.eval()
        with torch.no_grad():
            print(f"epoch {epoch}: loss {F.cross_entropy(model(inputs), labels):.3f}")
        model.train()
        for index, (x, y) in enumerate(zip(inputs.split(16), labels.split(16), strict=True)):
            scores = model(x).softmax(-1) if arguments.softmax_twice else model(x)
            (F.cross_entropy(scores, y) / 2).backward()
            if index % 2:
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                warm_up.step()
                optimizer.zero_grad()


if __name__ == "__main__":
    main()
