from torch import nn


class Perceptron(nn.Module):
    def __init__(self, features, width, classes, activation):
        super().__init__()
        self.hidden = nn.Linear(features, width)
        self.activation = activation()
        self.head = nn.Linear(width, classes)

    def forward(self, x):
        return self.head(self.activation(self.hidden(x)))
