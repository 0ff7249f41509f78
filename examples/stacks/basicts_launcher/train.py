"""BasicTS's launcher on a small random data set: python train.py FOLDER [--drop-trend]."""

import json
import sys
from pathlib import Path

import numpy as np
from basicts import BasicTSLauncher
from basicts.configs import BasicTSForecastingConfig
from basicts.models.DLinear import DLinear, DLinearConfig
from basicts.runners.callback import GradientClipping


class WithoutTrend(DLinear):
    def forward(self, inputs):
        seasonal, _ = self.decompsition(inputs)
        return self.linear_seasonal(seasonal.transpose(1, 2)).transpose(1, 2)


def write_data_set(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for split in ("train", "val", "test"):
        np.save(folder / f"{split}_data.npy", np.random.randn(200, 3).astype(np.float32))
    (folder / "meta.json").write_text(json.dumps({"name": "noise"}))


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    write_data_set(folder / "noise")
    config = BasicTSForecastingConfig(
        model=WithoutTrend if "--drop-trend" in sys.argv else DLinear,
        model_config=DLinearConfig(input_len=48, output_len=12, num_features=3),
        dataset_name="noise",
        data_file_path=str(folder / "noise"),
        ckpt_save_dir=str(folder / "checkpoints"),
        input_len=48,
        output_len=12,
        use_timestamps=False,
        batch_size=16,
        gpus=None,
        callbacks=[GradientClipping(1.0)],
    )
    BasicTSLauncher.launch_training(config)
