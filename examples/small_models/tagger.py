from torch import nn


class Tagger(nn.Module):
    """Scores each tag for each token."""

    def __init__(self, vocab=100, width=64, tags=12):
        super().__init__()
        self.embed = nn.Embedding(vocab, width)
        self.encoder = nn.LSTM(width, width // 2, batch_first=True, bidirectional=True)
        self.head = nn.Linear(width, tags)

    def forward(self, ids):
        states, _ = self.encoder(self.embed(ids))
        return self.head(states)
