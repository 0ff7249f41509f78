_target_: perceptron.Perceptron
features: ${data.features}
width: ${width}
classes: ${data.classes}
activation:
  _target_: torch.nn.GELU
  _partial_: true
