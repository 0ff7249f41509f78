from basicts import BasicTSLauncher
from basicts.configs import BasicTSForecastingConfig
from basicts.models.iTransformer import iTransformerConfig, iTransformerForForecasting
from basicts.runners.callback import GradientClipping

config = BasicTSForecastingConfig(
    model=iTransformerForForecasting,
    model_config=iTransformerConfig(input_len=336, output_len=96, num_features=7),
    dataset_name="ETTh1",
    input_len=336,
    output_len=96,
    callbacks=[GradientClipping(1.0)],
)

if __name__ == "__main__":
    BasicTSLauncher.launch_training(config)
