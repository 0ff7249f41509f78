# The planted bug: a threshold that no input reaches, so nothing gets past the activation.
defaults:
  - mlp
  - _self_

activation:
  _target_: torch.nn.Threshold
  threshold: 100.0
  value: 0.0
