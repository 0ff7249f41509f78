"""A config in the shape of BasicTS 0.x."""

from easydict import EasyDict
from torch import nn


class Forecaster(nn.Module):
    def __init__(self, num_nodes, input_len, output_len, residual):
        super().__init__()
        self.residual = residual
        self.across_nodes = nn.Linear(num_nodes, num_nodes)
        self.across_time = nn.Linear(input_len, output_len)

    def forward(self, history_data, future_data, batch_seen, epoch, train):
        values = history_data[..., 0]
        mixed = self.across_nodes(values)
        # The planted bug: with no residual, this should be `mixed`.
        values = values + mixed if self.residual else values
        return self.across_time(values.transpose(1, 2)).transpose(1, 2).unsqueeze(-1)


CFG = EasyDict()
CFG.MODEL = EasyDict(ARCH=Forecaster, FORWARD_FEATURES=[0, 1], TARGET_FEATURES=[0])
CFG.MODEL.PARAM = {"num_nodes": 207, "input_len": 12, "output_len": 12, "residual": True}
CFG.TRAIN = EasyDict(LOSS=nn.functional.l1_loss, CLIP_GRAD_PARAM={"max_norm": 5.0})
CFG.TRAIN.OPTIM = EasyDict(TYPE="Adam", PARAM={"lr": 2e-3})
